/* Load and launch a compiled kernel through NVIDIA's driver. native.py builds this module and writes its recipes. */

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

static PyObject *DATA_PTR, *BASE, *SHAPE, *STRIDES;

/* The three that native.py packs. */
typedef struct {
  uint64_t function;
  uint32_t threads, shared;
} Kernel;

typedef struct {
  uint32_t type, itemsize, swizzle, rank, block[MOST_RANK];
} Map;

typedef union { /* little-endian, so the driver may read a narrower integer from it */
  int64_t integer;
  float real;
} Slot;

typedef struct {
  _Alignas(128) char encoded[MOST_MAPS][128];
  Slot slots[MOST_PARAMETERS];
  void *parameters[MOST_PARAMETERS];
  int count, encodings;
  const char *kind;
  const Map *maps;
  uint64_t addresses; /* all of them, or-ed together */
} Call;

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

/* The driver counts dimensions from the last, and takes no stride for that one. */
static int encode(void *encoded, const Map *map, uint64_t start, const uint64_t *shape, const uint64_t *strides) {
  static const uint32_t ones[MOST_RANK] = {1, 1, 1, 1, 1};
  uint64_t sizes[MOST_RANK], bytes[MOST_RANK];
  for (uint32_t dim = 0, last = map->rank - 1; dim <= last; dim++)
    sizes[dim] = shape[last - dim], bytes[dim] = strides[last - dim] * map->itemsize;
  return cuTensorMapEncodeTiled(encoded, map->type, map->rank, (void *)start, sizes, bytes + 1, map->block, ones, 0,
                                map->swizzle, L2_PROMOTION_128B, 0);
}

static int start(const Kernel *kernel, unsigned programs, void *stream, void **parameters) {
  return cuLaunchKernel((void *)kernel->function, programs, 1, 1, kernel->threads, 1, 1, kernel->shared, stream,
                        parameters, NULL);
}

static Slot *next(Call *call) {
  Slot *slot = call->slots + call->count;
  return call->parameters[call->count++] = slot;
}

static uint64_t address(Call *call, PyObject *tensor) {
  PyObject *number = PyObject_CallMethodNoArgs(tensor, DATA_PTR);
  uint64_t value = number ? PyLong_AsUnsignedLongLong(number) : 0;
  Py_XDECREF(number);
  call->addresses |= value;
  return value;
}

/* A descriptor is a tensor map, then its shape, then its strides. */
static void describe(Call *call, PyObject *descriptor) {
  const Map *map = call->maps++;
  void *encoded = call->parameters[call->count++] = call->encoded[call->encodings++];
  const uint64_t *shape = (uint64_t *)(call->slots + call->count);
  PyObject *names[] = {SHAPE, STRIDES};
  for (int which = 0; which < 2; which++) {
    PyObject *list = PyObject_GetAttr(descriptor, names[which]);
    for (uint32_t dim = 0; list && dim < map->rank && !PyErr_Occurred(); dim++) {
      PyObject *item = PyList_GetItem(list, dim);
      next(call)->integer = item ? PyLong_AsLongLong(item) : 0;
    }
    Py_XDECREF(list);
    if (PyErr_Occurred()) return;
  }
  PyObject *base = PyObject_GetAttr(descriptor, BASE);
  uint64_t first = base ? address(call, base) : 0;
  Py_XDECREF(base);
  if (!PyErr_Occurred()) failed(encode(encoded, map, first, shape, shape + map->rank));
}

/* Each argument that is not a tuple has a letter in `kind`. */
static int gather(Call *call, PyObject *tuple) {
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(tuple); at++) {
    PyObject *value = PyTuple_GET_ITEM(tuple, at);
    if (PyTuple_Check(value)) {
      if (gather(call, value)) return -1;
      continue;
    }
    switch (*call->kind++) {
      case 'p': next(call)->integer = address(call, value); break;
      case 'i': next(call)->integer = PyLong_AsLongLong(value); break;
      case 'f': next(call)->real = PyFloat_AsDouble(value); break;
      case 'd': describe(call, value); break;
      case 'n': if (value == Py_None) break; /* fall through */
      default: PyErr_SetString(PyExc_TypeError, "a launch's arguments must have the same types on every call");
    }
    if (PyErr_Occurred()) return -1;
  }
  return 0;
}

/* launch(kernel, kinds, maps, fixed, aligned, device, current_stream, programs, args). The first four are bytes.
   If `aligned` and some pointer is not, it launches nothing and returns False. */
static PyObject *launch(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  if (count != 9 || !PyTuple_Check(given[8])) return PyErr_Format(PyExc_TypeError, "launch takes a recipe and a call");
  const Kernel *kernel = (Kernel *)PyBytes_AS_STRING(given[0]);
  long programs = PyLong_AsLong(given[7]);
  if (PyErr_Occurred()) return NULL;
  if (!programs) Py_RETURN_TRUE;
  if (failed(enter(PyLong_AsLong(given[5])))) return NULL;

  Call call;
  call.count = call.encodings = call.addresses = 0;
  call.kind = PyBytes_AS_STRING(given[1]);
  call.maps = (Map *)PyBytes_AS_STRING(given[2]);
  if (gather(&call, given[8])) return NULL;
  if (*call.kind) return PyErr_Format(PyExc_TypeError, "a launch must have as many arguments on every call");
  if (given[4] == Py_True && call.addresses % 16) Py_RETURN_FALSE;
  for (Py_ssize_t at = 0; at < PyBytes_GET_SIZE(given[3]); at += sizeof(Slot))
    call.parameters[call.count++] = PyBytes_AS_STRING(given[3]) + at;

  PyObject *number = PyObject_CallOneArg(given[6], given[5]);
  if (!number) return NULL;
  void *stream = PyLong_AsVoidPtr(number);
  Py_DECREF(number);
  int code;
  Py_BEGIN_ALLOW_THREADS /* it blocks while the device's queue is full */
  code = start(kernel, programs, stream, call.parameters);
  Py_END_ALLOW_THREADS
  if (failed(code)) return NULL;
  Py_RETURN_TRUE;
}

/* Run a tape's launches, as tape.py lays them out, on the tensors at `addresses`. It needs no interpreter. */
static int play(const uint64_t *word, const uint64_t *addresses, int device, void *stream) {
  _Alignas(128) char encoded[MOST_MAPS][128];
  void *parameters[MOST_PARAMETERS];
  int code = enter(device);
  for (uint64_t launches = *word++; launches && !code; launches--) {
    const Kernel *kernel = (Kernel *)word;
    const uint64_t programs = word[2], count = word[3], *slots = word + 4;
    for (uint64_t at = 0; at < count; at++) parameters[at] = (void *)(slots + at);
    word = slots + count;
    for (uint64_t pointers = *word++; pointers; pointers--, word++)
      parameters[*word] = (void *)(addresses + slots[*word]);
    for (uint64_t maps = *word++; maps && !code; maps--, word += 6) {
      const Map *map = (Map *)(word + 1);
      const uint64_t *shape = slots + *word + 1;
      code = encode(parameters[*word] = encoded[maps - 1], map, addresses[slots[*word]], shape, shape + map->rank);
    }
    if (!code) code = start(kernel, programs, stream, parameters);
  }
  return code;
}

static PyObject *player(PyObject *module, PyObject *nothing) { return PyLong_FromVoidPtr(play); }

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
    {"launch", (PyCFunction)launch, METH_FASTCALL}, {"load", load, METH_VARARGS}, {"player", player, METH_NOARGS}, {NULL}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "hwsel_launcher", NULL, -1, METHODS};

PyMODINIT_FUNC PyInit_hwsel_launcher(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
#define FIND(name) \
  if (!driver || !(name = dlsym(driver, #name))) return PyErr_Format(PyExc_RuntimeError, "%s", dlerror());
  FIND(cuGetErrorString) FIND(cuCtxGetCurrent) FIND(cuCtxSetCurrent) FIND(cuDevicePrimaryCtxRetain)
  FIND(cuModuleLoadData) FIND(cuModuleGetFunction) FIND(cuFuncSetAttribute) FIND(cuLaunchKernel)
  FIND(cuTensorMapEncodeTiled)
  DATA_PTR = PyUnicode_InternFromString("data_ptr");
  BASE = PyUnicode_InternFromString("base");
  SHAPE = PyUnicode_InternFromString("shape");
  STRIDES = PyUnicode_InternFromString("strides");
  return PyModule_Create(&MODULE);
}
