/* libcuda and NVML in one file, over the cards that FAKE_CARDS lists, one a line, in bus order:
 *   name capability multiprocessors total_GiB free_GiB utilization processes compute_mode kind
 * Kind is "card", "unified" (memory queries are Not Supported), "slice" (of one card in MIG mode), "lost" (NVML's
 * queries say so) or "gone" (NVML has no handle for it). FAKE_PID is the number of each listed process.
 * More kinds: "mute" (the query of its load fails), "drawing" (its process also draws), "shared" (it has an MPS client),
 * "contained" (it tells the memory that all processes use, listed or not), "desktop" (the same, with a screen),
 * and those of the health queries below. FAKE_USED is a process's MiB. With FAKE_ONE_SLICE, CUDA shows only one device.
 * FAKE_NAME is NVML's name for every card. FAKE_CUDA and FAKE_NVML name a misbehaviour: crash, hang, chatter, or an error code. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef struct { char name[64], kind[16]; int chip, sms, total, free, busy, processes, mode, id; } Card;
static Card cards[32], parent = {"MIG-parent", "parent", 90, 132, 80, 80, 0, 0, 0, 99}, *visible[32], *listed[32];
static int count, shown, wholes, is_initialized;

static int start(const char *variable) {
  const char *how = getenv(variable) ? getenv(variable) : "";
  if (!strcmp(how, "crash")) { fputs("fatal in /home/someone/driver.c\n", stderr); raise(SIGSEGV); }
  if (!strcmp(how, "hang")) sleep(60);
  if (!strcmp(how, "chatter")) { puts("{\"answer\": \xff rubbish"); fflush(stdout); }
  FILE *file = fopen(getenv("FAKE_CARDS"), "r");
  for (Card *c = cards; fscanf(file, "%63s %d %d %d %d %d %d %d %15s", c->name, &c->chip, &c->sms, &c->total,
                               &c->free, &c->busy, &c->processes, &c->mode, c->kind) == 9; c++)
    c->id = count++;
  return atoi(how);
}
static int is(Card *c, const char *kind) { return !strcmp(c->kind, kind); }
static void uuid_of(Card *c, char *text) {
  sprintf(text, "%s-%02x000000-0000-0000-0000-000000000000", is(c, "slice") ? "MIG" : "GPU", 0xa0 + c->id % 32);
}
static int fastest_first(const void *a, const void *b) {
  Card *x = *(Card **)a, *y = *(Card **)b;
  return x->sms != y->sms ? y->sms - x->sms : x->id - y->id;
}

int cuInit(unsigned flags) {
  int status = start("FAKE_CUDA");
  if (status) return status;
  Card *order[32];
  for (int i = 0; i < count; i++) visible[i] = order[i] = &cards[i];
  if (strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID")) qsort(order, count, sizeof(Card *), fastest_first);
  if (!getenv("CUDA_VISIBLE_DEVICES")) memcpy(visible, order, sizeof order), shown = count;
  else for (char *rest = strdup(getenv("CUDA_VISIBLE_DEVICES")), *entry; (entry = strsep(&rest, ","));) {
    char *end, text[64];
    long index = strtol(entry, &end, 10);
    Card *found = end != entry && index >= 0 && index < count ? order[index] : NULL;
    for (int i = 0; i < count; i++)
      if (uuid_of(&cards[i], text), strlen(entry) > 4 && !strncmp(text, entry, strlen(entry))) found = &cards[i];
    if (!found) break;
    for (int i = 0; i < shown; i++) if (visible[i] == found) return 101;
    visible[shown++] = found;
  }
  if (shown && getenv("FAKE_ONE_SLICE")) shown = 1;
  is_initialized = 1;
  return shown ? 0 : 100;
}
int cuGetErrorString(int status, const char **text) { *text = status == 803 ? "driver mismatch" : "other"; return 0; }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("FAKE_VERSION") ?: "13000"); return 0; }
int cuDeviceGetCount(int *n) { *n = shown; return is_initialized ? 0 : 3; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int d) { strncpy(name, visible[d]->name, size); return 0; }
int cuDeviceGetUuid_v2(unsigned char *uuid, int d) { memset(uuid, 0, 16); uuid[0] = 0xa0 + visible[d]->id; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int d) { *bytes = (u64)visible[d]->total << 30; return 0; }
int cuDeviceGetAttribute(int *value, int key, int d) {
  Card *c = visible[d];
  switch (key) {
    case 1: *value = 1024; return 0;
    case 13: *value = strcmp(c->name, "slow") ? 1500000 : 500000; return 0;
    case 16: *value = c->sms; return 0;
    case 18: *value = is(c, "unified"); return 0;
    case 20: *value = c->mode; return 0;
    case 75: *value = c->chip / 10; return 0;
    case 76: *value = c->chip % 10; return 0;
  }
  return 1;
}

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };
int nvmlInitWithFlags(unsigned flags) {
  int status = start("FAKE_NVML"), sliced = 0;
  for (int i = 0; i < count; i++)
    if (!is(&cards[i], "slice")) listed[wholes++] = &cards[i];
    else if (!sliced++) listed[wholes++] = &parent;
  return status;
}
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cuDriverGetVersion(version); }
int nvmlDeviceGetCount_v2(unsigned *n) { *n = wholes; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Card **c) { *c = listed[i]; return is(*c, "gone") ? GPU_IS_LOST : 0; }
int nvmlDeviceGetName(Card *c, char *name, unsigned size) { strncpy(name, getenv("FAKE_NAME") ?: c->name, size); return 0; }
int nvmlDeviceGetUUID(Card *c, char *text, unsigned size) { uuid_of(c, text); return 0; }
int nvmlDeviceGetComputeMode(Card *c, int *mode) { *mode = c->mode; return 0; }
int nvmlDeviceGetCudaComputeCapability(Card *c, int *major, int *minor) {
  *major = c->chip / 10, *minor = c->chip % 10;
  return 0;
}
int nvmlDeviceGetMemoryInfo(Card *c, u64 *memory) {
  memory[0] = (u64)c->total << 30, memory[1] = (u64)c->free << 30, memory[2] = memory[0] - memory[1];
  return is(c, "unified") ? NOT_SUPPORTED : is(c, "lost") ? GPU_IS_LOST : 0;
}
int nvmlDeviceGetMemoryInfo_v2(Card *c, u64 *memory) {
  memory[4] = (u64)(c->total - c->free) << 30;
  return is(c, "contained") || is(c, "desktop") ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetNumaNodeId(Card *c, unsigned *node) { *node = 1; return strcmp(c->name, "GH200") ? NOT_SUPPORTED : 0; }
int nvmlDeviceGetDisplayActive(Card *c, unsigned *is_active) { *is_active = is(c, "desktop"); return 0; }
int nvmlDeviceGetUtilizationRates(Card *c, unsigned *rates) { *rates = c->busy; return is(c, "slice") ? NOT_SUPPORTED : is(c, "mute") ? 999 : 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(Card *c, unsigned *n, u64 *first) {
  unsigned room = *n;
  *n = c->processes;
  if (room && *n) first[0] = atoi(getenv("FAKE_PID") ?: "0"), first[1] = atoll(getenv("FAKE_USED") ?: "3072") << 20;
  return room < *n ? INSUFFICIENT_SIZE : 0;
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Card *c, unsigned *n, u64 *first) {
  return is(c, "drawing") ? nvmlDeviceGetComputeRunningProcesses_v3(c, n, first) : (*n = 0);
}
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Card *c, unsigned *n, u64 *first) {
  unsigned room = *n;
  if ((*n = is(c, "shared")) && room) first[0] = 4000000, first[1] = 1 << 30;
  return room < *n ? INSUFFICIENT_SIZE : 0;
}
int nvmlSystemGetProcessName(unsigned pid, char *name, unsigned size) {
  strncpy(name, pid == 4000000 ? "client" : getenv("FAKE_PROGRAM") ?: "program", size);
  return 0;
}
int nvmlDeviceGetTemperature(Card *c, int sensor, unsigned *degrees) { *degrees = 40 + c->busy / 2; return 0; }
int nvmlDeviceGetPowerUsage(Card *c, unsigned *milliwatts) { *milliwatts = 60400 + 3000 * c->busy; return 0; }
int nvmlDeviceGetEnforcedPowerLimit(Card *c, unsigned *milliwatts) { *milliwatts = 400000; return 0; }
int nvmlDeviceGetTotalEccErrors(Card *c, int is_uncorrected, int is_aggregate, u64 *errors) {
  *errors = is(c, "ecc") || (is(c, "mended") && (is_aggregate || !is_uncorrected)) ? 2 : 0;
  return 0;
}
int nvmlDeviceGetRemappedRows(Card *c, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
  *corrected = *uncorrected = is(c, "mended"), *pending = is(c, "ecc") || is(c, "remapping"), *failed = is(c, "spent");
  return 0;
}
int nvmlDeviceGetRetiredPagesPendingStatus(Card *c, int *pending) { *pending = is(c, "retiring"); return 0; }
int nvmlDeviceGetSramEccErrorStatus(Card *c, u64 *status) { status[12] = is(c, "sram"); return 0; }
int nvmlDeviceGetRepairStatus(Card *c, unsigned *status) { status[2] = is(c, "repairing"); return 0; }
int nvmlDeviceGetFieldValues(Card *c, int n, unsigned *field) {
  field[7] = field[0] == 230 ? 0 : NOT_SUPPORTED, field[8] = is(c, "reboot") ? 2 : 0;
  return 0;
}
int nvmlDeviceGetMigMode(Card *c, unsigned *now, unsigned *next) { *now = *next = 1; return c == &parent ? 0 : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(Card *c, unsigned *n) { *n = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(Card *c, unsigned i, Card **slice) {
  *slice = &cards[i];
  return i < count && is(*slice, "slice") ? 0 : NOT_FOUND;
}
