/* A driver that runs nothing. It records the last launch, or else passes each one to `on_launch`. */

#include <stdint.h>
#include <string.h>

int sizes[256];               /* of the next launch's parameters, up to a zero: the test fills it in */
char parameters[256][128];
uint64_t launched[5];         /* function, programs, threads, shared memory, stream */
int launches, failure, allowed_shared;
int (*on_launch)(void *function, unsigned programs, void **parameters);
static __thread void *context;

int cuGetErrorString(int code, const char **text) { return *text = "out of luck", 0; }
int cuCtxGetCurrent(void **found) { return *found = context, 0; }
int cuCtxSetCurrent(void *chosen) { return context = chosen, 0; }
int cuDevicePrimaryCtxRetain(void **found, int device) { return *found = (void *)(intptr_t)(device + 1 ?: 1), 0; }
int cuModuleLoadData(void **module, const char *image) { return *module = context, !context || memcmp(image, "\177ELF", 4); }
int cuModuleGetFunction(void **function, void *module, const char *name) { return *function = module, 0; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return allowed_shared = value, attribute != 8; }

int current_stream(int device, void **stream) { return *stream = (void *)99, 0; }

int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, void **given, void **extra) {
  if (failure || !context || y * z * ty * tz != 1) return 1;
  if (on_launch) return on_launch(function, x, given);
  uint64_t facts[] = {(uint64_t)function, x, threads, shared, (uint64_t)stream};
  memcpy(launched, facts, sizeof facts);
  for (int at = 0; sizes[at]; at++) memcpy(parameters[at], given[at], sizes[at]);
  return launches++, 0;
}

/* Of a matrix. The map is just the arguments. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, void *start, const uint64_t *shape,
                           const uint64_t *strides, const uint32_t *block, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  uint64_t facts[16] = {type, rank, (uint64_t)start, shape[0], shape[1], strides[0], block[0], block[1], swizzle};
  memcpy(map, facts, sizeof facts);
  return (uint64_t)map % 64 || steps[0] != 1 || interleave || fill;
}
