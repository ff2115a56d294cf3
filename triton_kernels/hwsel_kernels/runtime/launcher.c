/* Load and launch compiled kernels through NVIDIA's driver. native.py builds this module and packs its launches. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <stdint.h>

enum { MOST_PARAMETERS = 256, MOST_MAPS = 8, MOST_RANK = 5, MAX_DYNAMIC_SHARED = 8, L2_PROMOTION_128B = 2 };

static int (*cuGetErrorString)(int, const char **);
static int (*cuCtxGetCurrent)(void **);
static int (*cuCtxSetCurrent)(void *);
static int (*cuDevicePrimaryCtxRetain)(void **, int);
static int (*cuModuleLoadData)(void **, const void *);
static int (*cuModuleGetFunction)(void **, void *, const char *);
static int (*cuFuncSetAttribute)(void *, int, int);
static int (*cuLaunchKernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,
                             void **, void **);
static int (*cuTensorMapEncodeTiled)(void *, int, uint32_t, void *, const uint64_t *, const uint64_t *,
                                     const uint32_t *, const uint32_t *, int, int, int, int);

static int failed(int code) {
  const char *text = "unknown error";
  if (code) {
    cuGetErrorString(code, &text);
    PyErr_Format(PyExc_RuntimeError, "CUDA error in an hwsel kernel: %s", text);
  }
  return code;
}

/* A thread that has made no CUDA call yet has no context. */
static int enter(int device) {
  void *context;
  int code = cuCtxGetCurrent(&context);
  if (code || context) return code;
  return (code = cuDevicePrimaryCtxRetain(&context, device)) ? code : cuCtxSetCurrent(context);
}

typedef struct {
  uint64_t parameter, type, itemsize, swizzle, rank, block[];
} Map;

/* The strides follow the `shape`. The driver counts dimensions from the last, and takes no stride for that one. */
static int encode(void *encoded, const Map *map, uint64_t start, const uint64_t *shape) {
  static const uint32_t ones[MOST_RANK] = {1, 1, 1, 1, 1};
  uint64_t sizes[MOST_RANK], bytes[MOST_RANK];
  uint32_t block[MOST_RANK];
  for (uint64_t dim = 0, last = map->rank - 1; dim <= last; dim++) {
    sizes[dim] = shape[last - dim];
    bytes[dim] = shape[map->rank + last - dim] * map->itemsize;
    block[dim] = map->block[last - dim];
  }
  return cuTensorMapEncodeTiled(encoded, map->type, map->rank, (void *)start, sizes, bytes + 1, block, ones, 0,
                                map->swizzle, L2_PROMOTION_128B, 0);
}

/* Run packed launches. `slots` has a word for each of the plan's values: an address, an integer or a float32's bits.
   Words are little-endian, so the driver may read a narrower parameter from one. This needs no Python. */
static int play(const uint64_t *word, const uint64_t *slots, int device, void *stream) {
  _Alignas(128) char encoded[MOST_MAPS][128];
  void *parameters[MOST_PARAMETERS];
  int code = enter(device);
  for (uint64_t launches = *word++; launches && !code; launches--) {
    const uint64_t function = word[0], threads = word[1], shared = word[2], programs = word[3], count = word[4];
    const uint64_t *given = word + 5;
    for (uint64_t at = 0; at < count; at++) parameters[at] = (void *)(given + at);
    word = given + count;
    for (uint64_t left = *word++; left; left--, word++) parameters[*word] = (void *)(slots + given[*word]);
    for (uint64_t left = *word++; left && !code; left--) {
      const Map *map = (const Map *)word;
      parameters[map->parameter] = encoded[left - 1];
      code = encode(encoded[left - 1], map, slots[given[map->parameter]], given + map->parameter + 1);
      word = map->block + map->rank;
    }
    if (!code) code = cuLaunchKernel((void *)function, programs, 1, 1, threads, 1, 1, shared, stream, parameters, NULL);
  }
  return code;
}

/* run(packed, values, device, stream). Values other than integers and floats are not read. */
static PyObject *run(PyObject *module, PyObject *args) {
  PyObject *packed, *values;
  int device, code;
  unsigned long long stream;
  if (!PyArg_ParseTuple(args, "SO!iK", &packed, &PyList_Type, &values, &device, &stream)) return NULL;
  union {
    uint64_t integer;
    float real;
  } slots[PyList_GET_SIZE(values) + 1];
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(values); at++) {
    PyObject *value = PyList_GET_ITEM(values, at);
    slots[at].integer = PyLong_Check(value) ? PyLong_AsUnsignedLongLongMask(value) : 0;
    if (PyFloat_Check(value)) slots[at].real = PyFloat_AS_DOUBLE(value);
  }
  Py_BEGIN_ALLOW_THREADS /* A launch blocks while the device's queue is full. */
  code = play((uint64_t *)PyBytes_AS_STRING(packed), &slots->integer, device, (void *)stream);
  Py_END_ALLOW_THREADS
  if (failed(code)) return NULL;
  Py_RETURN_NONE;
}

static PyObject *play_address(PyObject *module, PyObject *nothing) { return PyLong_FromVoidPtr(play); }

/* load(device, cubin, name, shared) gives the function's handle. It stays loaded. */
static PyObject *load(PyObject *module, PyObject *args) {
  int device, shared;
  const char *cubin, *name;
  Py_ssize_t size;
  void *loaded, *function;
  if (!PyArg_ParseTuple(args, "iy#si", &device, &cubin, &size, &name, &shared) || failed(enter(device)) ||
      failed(cuModuleLoadData(&loaded, cubin)) || failed(cuModuleGetFunction(&function, loaded, name)) ||
      failed(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, shared)))
    return NULL;
  return PyLong_FromVoidPtr(function);
}

static PyMethodDef METHODS[] = {
    {"run", run, METH_VARARGS}, {"load", load, METH_VARARGS}, {"play_address", play_address, METH_NOARGS}, {NULL}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "hwsel_launcher", NULL, -1, METHODS};

PyMODINIT_FUNC PyInit_hwsel_launcher(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
#define FIND(name) \
  if (!driver || !(name = dlsym(driver, #name))) return PyErr_Format(PyExc_RuntimeError, "%s", dlerror());
  FIND(cuGetErrorString) FIND(cuCtxGetCurrent) FIND(cuCtxSetCurrent) FIND(cuDevicePrimaryCtxRetain)
  FIND(cuModuleLoadData) FIND(cuModuleGetFunction) FIND(cuFuncSetAttribute) FIND(cuLaunchKernel)
  FIND(cuTensorMapEncodeTiled)
  return PyModule_Create(&MODULE);
}
