// The C++ dispatch cache. It stands before a Python kernel, an override's or one of our own ops', and keeps what Python
// decided for each key. _dispatch/cpp.py builds it and packs those decisions.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <bit>
#include <mutex>

namespace hwsel {

using Words = std::vector<int64_t>;
using Arguments = c10::ArrayRef<c10::IValue>;
using torch::jit::Stack;

// These three are as in cpp.py.
enum Kind { PYTHON, TORCH, PLAN, NODE };
enum Tag { NONE, SLOT, INT, BOOL, INTS, BOOLS };
constexpr c10::ScalarType DTYPES[] = {c10::kByte, c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kDouble};

struct Reader {
  const int64_t* at;
  int64_t word() { return *at++; }
  Words list() {
    const int64_t *first = at + 1, *end = first + *at;
    return Words(first, at = end);
  }
  std::optional<c10::OperatorHandle> op() {
    Words letters = list();
    return c10::Dispatcher::singleton().findSchema({std::string(letters.begin(), letters.end()), ""});
  }
};

struct Driver {
  int (*stream)(int32_t device, void** found);
  int (*play)(const int64_t* launches, const uint64_t* slots, int device, void* stream);
} driver;

bool is_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

// As in hwsel_kernels/runtime/plan.py.
struct Plan {
  struct Allocation {
    int64_t copy_of, dtype;
    Words sizes, strides;
  };
  c10::Device device;
  int64_t arguments, bytes;
  std::vector<Allocation> allocations;
  Words launches, outputs;
  std::optional<c10::OperatorHandle> aten_op;
  std::vector<std::pair<int64_t, Words>> aten_arguments;  // each after its tag

  explicit Plan(Reader& read) : device(c10::kCPU) {
    if (int64_t index = read.word(); index >= 0) device = c10::Device(c10::kCUDA, index);
    arguments = read.word(), bytes = read.word();
    for (int64_t left = read.word(); left; left--)
      allocations.push_back({read.word(), read.word(), read.list(), read.list()});
    launches = read.list(), aten_op = read.op();
    for (int64_t left = read.word(); left; left--) aten_arguments.push_back({read.word(), read.list()});
    outputs = read.list();
  }

  // Replace the last `count` values on the stack with the outputs. False, with nothing launched, if memory ran out.
  bool run(Stack& stack, size_t count) const {
    c10::SmallVector<c10::IValue, 32> values(stack.end() - count, stack.end());
    values.resize(arguments);
    c10::DeviceGuard on_device(device);
    c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset);
    try {
      for (const auto& [copy_of, dtype, sizes, strides] : allocations)
        values.emplace_back(copy_of >= 0
                                ? values[copy_of].toTensor().contiguous()
                                : at::empty_strided(sizes, strides, DTYPES[dtype], c10::kStrided, device, false));
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
    if (!launches.empty()) launch(values);
    if (aten_op) {
      Stack inner;
      for (const auto& [tag, words] : aten_arguments) {
        if (tag == SLOT) inner.push_back(values[words[0]]);
        if (tag == NONE) inner.emplace_back();
        if (tag == INT) inner.emplace_back(words[0]);
        if (tag == BOOL) inner.emplace_back(bool(words[0]));
        if (tag == INTS) inner.emplace_back(words);
        if (tag == BOOLS) inner.emplace_back(std::vector<bool>(words.begin(), words.end()));
      }
      aten_op->callBoxed(inner);
      values.append(inner.begin(), inner.end());
    }
    torch::jit::drop(stack, count);
    for (int64_t slot : outputs) stack.push_back(slot < 0 ? at::Tensor() : values[slot]);
    return true;
  }

  void launch(Arguments values) const {
    c10::SmallVector<uint64_t, 32> slots(values.size());
    for (size_t at = 0; at < values.size(); at++) {
      if (is_tensor(values[at])) slots[at] = reinterpret_cast<uint64_t>(values[at].toTensor().data_ptr());
      if (values[at].isDouble()) slots[at] = std::bit_cast<uint32_t>(float(values[at].toDouble()));
    }
    void* stream;
    int failure = driver.stream(device.index(), &stream);
    if (!failure) failure = driver.play(launches.data(), slots.data(), device.index(), stream);
    TORCH_CHECK(!failure, "CUDA error ", failure, " in an hwsel kernel");
  }
};

// As in hwsel_kernels/runtime/executor.py.
bool has_room(const Plan& fastest, const Plan& lean) try {
  if (fastest.device.is_cpu()) return true;
  auto bytes = at::accelerator::getDeviceStats(fastest.device.index()).allocated_bytes[0];
  return bytes.current + fastest.bytes <= std::max(bytes.peak, (bytes.current + lean.bytes) * 21 / 20);
} catch (const c10::Error&) {
  return true;
}

struct Decision {
  int64_t kind;
  int64_t* count;  // of the calls, for the report. It may be null.
  std::vector<Plan> plans;  // the fastest, and then a lean one if there is one
  // For an autograd node: its two ops, whether it saves each argument and result, and how many results have gradients.
  std::optional<c10::OperatorHandle> forward, backward;
  Words is_saved;
  int64_t differentiable;

  Decision(Reader read, int64_t* count) : kind(read.word()), count(count) {
    for (int64_t left = kind == PLAN ? read.word() : 0; left; left--) plans.emplace_back(read);
    if (kind == NODE) forward = read.op(), backward = read.op(), is_saved = read.list(), differentiable = read.word();
  }

  bool run(Stack& stack, size_t count) const {
    if (plans.size() == 1) return plans[0].run(stack, count);
    return (has_room(plans[0], plans[1]) && plans[0].run(stack, count)) || plans[1].run(stack, count);
  }
};

// As in _dispatch/autograd.py.
struct Node : torch::autograd::Function<Node> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(Context* ctx, at::TensorList, const Arguments* arguments, const Decision* decision) {
    Stack stack = arguments->vec();
    decision->forward->callBoxed(stack);
    Tensors saved, results;
    Words inputs, sizes;  // which arguments are tensors, and each argument's rank and sizes
    c10::impl::GenericList settings(c10::AnyType::get());
    for (const c10::IValue& value : *arguments) {
      c10::IntArrayRef shape = is_tensor(value) ? value.toTensor().sizes() : c10::IntArrayRef();
      sizes.push_back(shape.size());
      sizes.insert(sizes.end(), shape.begin(), shape.end());
      if (is_tensor(value)) inputs.push_back(saved.size());
      settings.push_back(value.isTensor() ? c10::IValue() : value);
      saved.push_back(is_tensor(value) && decision->is_saved[saved.size()] ? value.toTensor() : at::Tensor());
    }
    for (const c10::IValue& value : stack) {
      results.push_back(value.toTensor());
      saved.push_back(decision->is_saved[saved.size()] ? value.toTensor() : at::Tensor());
    }
    ctx->save_for_backward(std::move(saved));
    ctx->mark_non_differentiable(Tensors(results.begin() + decision->differentiable, results.end()));
    ctx->set_materialize_grads(false);
    ctx->saved_data["call"] =
        c10::ivalue::Tuple::create({decision->backward->schema().name(), settings, inputs, sizes});
    return results;
  }

  static Tensors backward(Context* ctx, Tensors grads) {
    const auto& call = ctx->saved_data["call"].toTupleRef().elements();
    Words inputs = call[2].toIntVector();
    Tensors found(inputs.size() + 2);
    if (std::none_of(grads.begin(), grads.end(), [](const at::Tensor& t) { return t.defined(); })) return found;
    auto optional = [](const at::Tensor& t) { return t.defined() ? c10::IValue(t) : c10::IValue(); };
    Tensors saved = ctx->get_saved_variables();
    Stack stack = call[1].toListRef().vec();
    std::vector<bool> needs(stack.size());
    for (size_t at = 0; at < inputs.size(); at++) {
      stack[inputs[at]] = optional(saved[inputs[at]]);
      needs[inputs[at]] = ctx->needs_input_grad(at);
    }
    torch::jit::push(stack, needs, call[3]);
    for (size_t at = 0; at < grads.size(); at++)
      torch::jit::push(stack, optional(grads[at]), optional(saved[needs.size() + at]));
    c10::Dispatcher::singleton().findSchemaOrThrow(call[0].toStringRef().c_str(), "").callBoxed(stack);
    for (size_t at = 0; at < inputs.size(); at++)
      if (stack[inputs[at]].isTensor()) found[at] = stack[inputs[at]].toTensor();
    return found;
  }
};

std::mutex guard;
std::unordered_map<std::string, std::shared_ptr<const Decision>> decisions;
thread_local const std::string* missing;  // the key of the call that is on its way to Python

void add(std::string& key, const void* data, size_t words) { key.append(static_cast<const char*>(data), 8 * words); }
void add(std::string& key, int64_t word) { add(key, &word, 1); }

// It has the parts of `Call.cache_key`, and each starts with a number for its kind. False if the call has no such key.
bool key_of(std::string& key, const c10::FunctionSchema& schema, Arguments arguments) {
  const at::Context& switches = at::globalContext();
  for (at::Float32Op op : {at::Float32Op::MATMUL, at::Float32Op::CONV})
    add(key, int64_t(switches.float32Precision(at::Float32Backend::CUDA, op)));
  add(key, switches.userEnabledCuDNN());
  bool writes_last = schema.arguments().back().is_out();
  for (const c10::IValue& value : arguments) {
    if (is_tensor(value)) {
      const at::Tensor& t = value.toTensor();
      if (!t.has_storage() || t.is_nested() || t.unsafeGetTensorImpl()->is_python_dispatch()) return false;
      if (writes_last && &value != &arguments.back() && t.is_alias_of(arguments.back().toTensor())) return false;
      int64_t is_aligned = reinterpret_cast<uint64_t>(t.const_data_ptr()) % 16 == 0, dtype = int64_t(t.scalar_type());
      add(key, 1 | t.dim() << 8 | dtype << 16 | is_aligned << 24 | int64_t(t.device().type()) << 32 |
                   (t.get_device() + 1L) << 40);
      add(key, t.sizes().data(), t.dim());
      add(key, t.strides().data(), t.dim());
    } else if (value.isInt() || value.isBool()) {
      add(key, 2 | value.isBool() << 8);
      add(key, value.isInt() ? value.toInt() : value.toBool());
    } else if (value.isDouble()) {
      double real = value.toDouble();
      add(key, 3 | (real < 0) << 8 | (real > 0) << 9 | (real < 1) << 10 | (real > 1) << 11);
    } else if (value.isList()) {
      add(key, 4 | value.toListRef().size() << 8);
      for (const c10::IValue& item : value.toListRef()) {
        if (!item.isInt() && !item.isBool()) return false;
        add(key, item.isInt() ? item.toInt() : item.toBool());
      }
    } else if (value.isString()) {
      add(key, 5 | value.toStringRef().size() << 8);
      key += value.toStringRef();
    } else if (value.isNone() || value.isTensor()) {
      add(key, 6);
    } else {
      return false;
    }
  }
  return true;
}

// It makes a call as Python decided. Python gets a call that it has not decided, or that no key describes.
struct Kernel : c10::OperatorKernel {
  struct Others {
    std::string name;
    c10::SafeKernelFunction python;
    std::optional<c10::SafeKernelFunction> torchs;  // for an override; without one, the call goes to the next key
    c10::DispatchKey key, backend;  // The backend is set for our own ops alone.
  };
  explicit Kernel(Others given) : others(std::make_shared<const Others>(std::move(given))) {}
  std::shared_ptr<const Others> others;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto own = others;  // Another thread may turn the switch off, which frees this kernel.
    size_t count = op.schema().arguments().size();
    Arguments arguments = torch::jit::last(*stack, count);
    bool has_key = !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PythonDispatcher);
    int64_t need_gradients = 0;  // a bit for each argument
    if (own->backend != c10::DispatchKey::Undefined &&
        own->key != own->backend) {  // It is at our own op's autograd key.
      has_key &= (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId() == own->backend;
      for (size_t at = 0; has_key && at < count; at++) {
        if (!is_tensor(arguments[at])) continue;
        has_key = !arguments[at].toTensor()._fw_grad(0).defined();
        need_gradients |= int64_t(arguments[at].toTensor().requires_grad() && at::GradMode::is_enabled()) << at;
      }
    }
    std::string key;
    key.reserve(512);
    add(key += own->name, need_gradients);
    has_key = has_key && key_of(key, op.schema(), arguments);
    std::shared_ptr<const Decision> decision;
    if (has_key) {
      std::lock_guard<std::mutex> lock(guard);
      if (auto found = decisions.find(key); found != decisions.end()) decision = found->second;
    }

    if (!decision || decision->kind == PYTHON || (decision->kind == PLAN && !decision->run(*stack, count))) {
      missing = has_key && !decision ? &key : nullptr;
      auto forget = c10::make_scope_exit([] { missing = nullptr; });
      return own->python.callBoxed(op, keys, stack);
    }
    if (decision->count) __atomic_fetch_add(decision->count, 1, __ATOMIC_RELAXED);
    if (decision->kind == TORCH && own->torchs) own->torchs->callBoxed(op, keys, stack);
    if (decision->kind == TORCH && !own->torchs) op.redispatchBoxed(keys.remove(own->key), stack);
    if (decision->kind == NODE) {
      Node::Tensors tensors;
      for (const c10::IValue& value : arguments)
        if (is_tensor(value)) tensors.push_back(value.toTensor());
      tensors = Node::apply(at::TensorList(tensors), &arguments, decision.get());
      torch::jit::drop(*stack, count);
      stack->insert(stack->end(), tensors.begin(), tensors.begin() + op.schema().returns().size());
    }
  }
};

// As `Op.autocast` does.
struct Cast : c10::OperatorKernel {
  explicit Cast(c10::DeviceType device) : device(device) {}
  c10::DeviceType device;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard off(at::autocast::get_autocast_dispatch_key_from_device_type(device));
    for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); value++) {
      if (!is_tensor(*value) || value->toTensor().device().type() != device) continue;
      c10::ScalarType type = value->toTensor().scalar_type();
      if (type == c10::kHalf || type == c10::kBFloat16 || type == c10::kFloat)
        *value = value->toTensor().to(at::autocast::get_autocast_dtype(device));
    }
    op.callBoxed(stack);
  }
};

c10::SafeKernelFunction kernel_of(const char* op, const char* overload, c10::DispatchKey key) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(op, overload).getComputedKernelForDispatchKey(key);
}

template <class Functor>
void put(torch::Library* library, const std::string& op, c10::DispatchKey key, std::unique_ptr<Functor> kernel) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // torch would warn that a kernel is replaced.
  } silence;
  c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  library->impl(op.c_str(), torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
}

extern "C" {

void connect(decltype(Driver::stream) stream, decltype(Driver::play) play) { driver = {stream, play}; }

// Call it before the Python kernel is registered, and `install` after. At BackendSelect, torch has no kernel.
void* torchs_kernel(const char* op, const char* overload, const char* key_name) {
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  if (key == c10::DispatchKey::BackendSelect) return new std::optional<c10::SafeKernelFunction>();
  return new std::optional(kernel_of(op, overload, key));
}

void* install(const char* op, const char* overload, const char* key_name, const char* name,
              std::optional<c10::SafeKernelFunction>* torchs) {
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  Kernel::Others others{std::string(name) + '\n', kernel_of(op, overload, key), *torchs, key,
                        c10::DispatchKey::Undefined};
  delete torchs;
  auto library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  put(library, std::string(op) + (*overload ? "." : "") + overload, key, std::make_unique<Kernel>(others));
  return library;
}

void uninstall(torch::Library* library) { delete library; }

// It stands at autograd's key, and for inference mode at the backend's.
void serve(const char* op, const char* backend_name, bool autocasts) {
  static auto* library = new torch::Library(torch::Library::IMPL, "hwsel", std::nullopt, __FILE__, __LINE__);
  std::string name = backend_name;
  c10::DispatchKey backend = c10::parseDispatchKey(name);
  for (c10::DispatchKey key : {c10::parseDispatchKey("Autograd" + name), backend})
    put(library, op, key,
        std::make_unique<Kernel>(Kernel::Others{std::string(op) + '\n', kernel_of(op, "", key), {}, key, backend}));
  if (autocasts)
    put(library, op, c10::parseDispatchKey("Autocast" + name),
        std::make_unique<Cast>(c10::dispatchKeyToDeviceType(backend)));
}

// The key lasts until the Python kernel returns.
const std::string* take_key() { return std::exchange(missing, nullptr); }

// It returns the number of entries.
int store(const std::string* key, const int64_t* words, int64_t* count) {
  auto decision = std::make_shared<const Decision>(Reader{words}, count);
  std::lock_guard<std::mutex> lock(guard);
  decisions[*key] = std::move(decision);
  return decisions.size();
}

void clear() {
  std::lock_guard<std::mutex> lock(guard);
  decisions.clear();
}
}

}  // namespace hwsel
