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

/* The three structs that native.py packs. */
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
  if (failed(cuCtxGetCurrent(&context))) return -1;
  return !context && (failed(cuDevicePrimaryCtxRetain(&context, device)) || failed(cuCtxSetCurrent(context)));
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

/* A descriptor is a tensor map, then its shape, then its strides. The driver counts dimensions from the last. */
static void describe(Call *call, PyObject *descriptor) {
  static const uint32_t ones[MOST_RANK] = {1, 1, 1, 1, 1};
  const Map *map = call->maps++;
  void *encoded = call->parameters[call->count++] = call->encoded[call->encodings++];
  PyObject *names[] = {SHAPE, STRIDES};
  uint64_t numbers[2][MOST_RANK];
  for (int which = 0; which < 2; which++) {
    PyObject *list = PyObject_GetAttr(descriptor, names[which]);
    for (uint32_t dim = 0; list && dim < map->rank && !PyErr_Occurred(); dim++) {
      PyObject *item = PyList_GetItem(list, dim);
      next(call)->integer = item ? PyLong_AsLongLong(item) : 0;
      numbers[which][map->rank - 1 - dim] = call->slots[call->count - 1].integer * (which ? map->itemsize : 1);
    }
    Py_XDECREF(list);
    if (PyErr_Occurred()) return;
  }
  PyObject *base = PyObject_GetAttr(descriptor, BASE);
  void *start = base ? (void *)address(call, base) : NULL;
  Py_XDECREF(base);
  if (!PyErr_Occurred())
    failed(cuTensorMapEncodeTiled(encoded, map->type, map->rank, start, numbers[0], numbers[1] + 1, map->block, ones,
                                  0, map->swizzle, L2_PROMOTION_128B, 0));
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
  if (enter(PyLong_AsLong(given[5]))) return NULL;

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
  code = cuLaunchKernel((void *)kernel->function, programs, 1, 1, kernel->threads, 1, 1, kernel->shared, stream,
                        call.parameters, NULL);
  Py_END_ALLOW_THREADS
  if (failed(code)) return NULL;
  Py_RETURN_TRUE;
}

/* load(device, cubin, name, shared) gives the function's handle. It stays loaded. */
static PyObject *load(PyObject *module, PyObject *args) {
  int device, shared;
  const char *cubin, *name;
  Py_ssize_t size;
  void *loaded, *function;
  if (!PyArg_ParseTuple(args, "iy#si", &device, &cubin, &size, &name, &shared) || enter(device) ||
      failed(cuModuleLoadData(&loaded, cubin)) || failed(cuModuleGetFunction(&function, loaded, name)) ||
      failed(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, shared)))
    return NULL;
  return PyLong_FromVoidPtr(function);
}

static PyMethodDef METHODS[] = {{"launch", (PyCFunction)launch, METH_FASTCALL}, {"load", load, METH_VARARGS}, {NULL}};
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
