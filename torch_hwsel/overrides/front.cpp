// Stands in front of an override's Python kernel, and repeats what that did for a call of the same layout.
// front.py builds it. hwsel_kernels/runtime/tape.py writes the tapes that it plays.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>

namespace {

using Words = std::vector<int64_t>;
using Arguments = c10::ArrayRef<c10::IValue>;
constexpr size_t MOST_VERDICTS = 16384;
constexpr c10::ScalarType TYPES[] = {c10::kByte, c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kDouble};  // tape.py's

struct Verdict {
  int64_t* count;  // null if only Python can run the call
  Words tape;  // empty if the call is torch's
};

struct Driver {
  int (*stream)(int32_t device, void** found);
  int (*play)(const int64_t* launches, const uint64_t* addresses, int device, void* stream);
} driver;

std::mutex guard;
std::unordered_map<std::string, std::shared_ptr<const Verdict>> verdicts;
thread_local const std::string* asked;  // the key of the call that Python is judging

void add(std::string& key, const void* data, size_t words) { key.append(static_cast<const char*>(data), 8 * words); }
void add(std::string& key, int64_t word) { add(key, &word, 1); }

// All that a verdict may depend on. False if the call has no such key.
bool describe(std::string& key, const c10::FunctionSchema& schema, Arguments arguments) {
  const at::Context& switches = at::globalContext();
  add(key, switches.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) == at::Float32Precision::TF32);
  add(key, switches.userEnabledCuDNN());
  bool writes_last = schema.arguments().back().is_out();
  for (const c10::IValue& value : arguments) {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& t = value.toTensor();
      if (!t.has_storage() || t.is_nested() || t.unsafeGetTensorImpl()->is_python_dispatch()) return false;
      if (writes_last && &value != &arguments.back() && t.is_alias_of(arguments.back().toTensor())) return false;
      int64_t misaligned = reinterpret_cast<uint64_t>(t.const_data_ptr()) % 16;
      int64_t type = int64_t(t.scalar_type()), device = t.get_device() + 1;
      add(key, 1 | t.dim() << 8 | type << 16 | misaligned << 24 | device << 32);
      add(key, t.sizes().data(), t.dim());
      add(key, t.strides().data(), t.dim());
    } else if (value.isInt() || value.isBool()) {
      add(key, 2);
      add(key, value.isInt() ? value.toInt() : value.toBool());
    } else if (value.isDouble()) {
      double real = value.toDouble();
      add(key, 3);
      add(key, &real, 1);
    } else if (value.isList()) {
      add(key, 4 | value.toListRef().size() << 8);
      for (const c10::IValue& item : value.toListRef()) {
        if (!item.isInt() && !item.isBool()) return false;
        add(key, item.isInt() ? item.toInt() : item.toBool());
      }
    } else if (value.isNone() || value.isTensor()) {
      add(key, 5);
    } else {
      return false;
    }
  }
  return true;
}

// False, with nothing launched, if there is no memory.
bool play(const int64_t* word, torch::jit::Stack& stack, size_t count) {
  c10::SmallVector<at::Tensor, 24> tensors;
  c10::SmallVector<uint64_t, 24> addresses;
  for (const c10::IValue& value : torch::jit::last(stack, count))
    tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
  c10::Device device = tensors[0].device();
  c10::DeviceGuard on_device(device);
  for (int64_t left = *word++; left; left--, word += 2 + 2 * word[1]) {
    c10::IntArrayRef sizes(word + 2, word[1]), strides(word + 2 + word[1], word[1]);
    try {
      tensors.push_back(at::empty_strided(sizes, strides, TYPES[word[0]], c10::kStrided, device, false));
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
  }
  for (const at::Tensor& t : tensors) addresses.push_back(t.defined() ? reinterpret_cast<uint64_t>(t.data_ptr()) : 0);
  torch::jit::drop(stack, count);
  for (int64_t left = *word++; left; left--, word++) stack.emplace_back(*word < 0 ? at::Tensor() : tensors[*word]);
  void* stream;
  int failure = driver.stream(device.index(), &stream);
  if (!failure) failure = driver.play(word, addresses.data(), device.index(), stream);
  TORCH_CHECK(!failure, "CUDA error ", failure, " in an hwsel kernel");
  return true;
}

struct Kernels {
  std::string name;  // of what judges: a key starts with it
  c10::SafeKernelFunction torchs, python;
};

struct Front : c10::OperatorKernel {
  std::shared_ptr<const Kernels> kernels;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    auto own = kernels;  // another thread may turn the switch off
    size_t count = op.schema().arguments().size();
    std::string key;
    key.reserve(512);
    bool has_key = describe(key += own->name, op.schema(), torch::jit::last(*stack, count));
    std::shared_ptr<const Verdict> verdict;
    if (has_key) {
      std::lock_guard<std::mutex> lock(guard);
      if (auto found = verdicts.find(key); found != verdicts.end()) verdict = found->second;
    }
    if (verdict && verdict->count && (verdict->tape.empty() || play(verdict->tape.data(), *stack, count))) {
      __atomic_fetch_add(verdict->count, 1, __ATOMIC_RELAXED);
      if (verdict->tape.empty()) own->torchs.callBoxed(op, keys, stack);
      return;
    }
    struct Restore {
      const std::string* outer = asked;
      ~Restore() { asked = outer; }
    } restore;
    asked = has_key && !verdict ? &key : nullptr;
    own->python.callBoxed(op, keys, stack);
  }
};

c10::SafeKernelFunction kernel_of(const char* op, const char* overload, const char* backend) {
  auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(op, overload);
  return handle.getComputedKernelForDispatchKey(c10::parseDispatchKey(backend));
}

}  // namespace

extern "C" {

void connect(decltype(Driver::stream) stream, decltype(Driver::play) play) { driver = {stream, play}; }

// Call it before the Python kernel is registered, and `install` after.
void* torchs_kernel(const char* op, const char* overload, const char* backend) {
  return new c10::SafeKernelFunction(kernel_of(op, overload, backend));
}

void* install(const char* op, const char* overload, const char* backend, const char* name,
              c10::SafeKernelFunction* torchs) {
  auto front = std::make_unique<Front>();
  front->kernels.reset(new Kernels{std::string(name) + '\n', *torchs, kernel_of(op, overload, backend)});
  delete torchs;
  auto library = new torch::Library(torch::Library::IMPL, "aten", c10::parseDispatchKey(backend), __FILE__, __LINE__);
  std::string full = std::string(op) + (*overload ? "." : "") + overload;
  library->impl(full.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(front)));
  return library;
}

void uninstall(torch::Library* library) { delete library; }

bool is_asking() { return asked; }

// Of the call that this thread is judging. Each repeat adds one to `count`.
void remember(int64_t* count, const int64_t* tape, size_t words) {
  std::lock_guard<std::mutex> lock(guard);
  if (verdicts.size() >= MOST_VERDICTS) verdicts.clear();
  if (asked) verdicts[*asked].reset(new Verdict{count, Words(tape, tape + words)});
}
}
