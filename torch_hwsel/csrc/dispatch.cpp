// The C++ dispatch cache. It stands before a Python kernel, an override's or one of our own ops', and keeps what Python
// decided for each key. _dispatch/cpp.py builds it and packs those decisions.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/native_layer_norm_backward_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <bit>
#include <mutex>
#include <ranges>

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

  void tally() const {
    if (count) __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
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

// It has the parts of `Call.cache_key`, each after a number for its kind. Boxed and unboxed arguments give the same
// key.
struct Key {
  c10::SmallVector<int64_t, 128> words;
  bool is_valid = !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PythonDispatcher);

  Key(int64_t owner, int64_t need_gradients) : words{owner, need_gradients} {
    const at::Context& switches = at::globalContext();
    for (at::Float32Op op : {at::Float32Op::MATMUL, at::Float32Op::CONV})
      words.push_back(int64_t(switches.float32Precision(at::Float32Backend::CUDA, op)));
    words.push_back(switches.userEnabledCuDNN());
  }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(words.data()), 8 * words.size()}; }

  void add(const at::Tensor& t) {
    if (!t.defined()) return words.push_back(0);
    is_valid &= t.has_storage() && !t.is_nested() && !t.unsafeGetTensorImpl()->is_python_dispatch();
    if (!is_valid) return;
    bool is_aligned = reinterpret_cast<uint64_t>(t.const_data_ptr()) % 16 == 0;
    words.append({1, t.dim(), int64_t(t.scalar_type()), t.get_device(), is_aligned});
    words.append(t.sizes().begin(), t.sizes().end());
    words.append(t.strides().begin(), t.strides().end());
  }
  void add(int64_t number) { words.append({2, number}); }
  void add(bool flag) { words.append({3, flag}); }
  void add(double real) { words.append({4, real < 0, real > 0, real < 1, real > 1}); }
  void add(const c10::SymInt& number) {
    number.is_heap_allocated() ? void(is_valid = false) : add(number.expect_int());
  }
  void add(std::ranges::sized_range auto const& list) {
    words.append({5, int64_t(list.size())});
    for (const auto& item : list) add(item);
  }
  template <class T>
  void add(const std::optional<T>& value) {
    value ? add(*value) : words.push_back(0);
  }
  void add(at::OptionalSymIntArrayRef list) { list ? add(*list) : words.push_back(0); }
  void add(const at::Scalar& number) { add(c10::IValue(number)); }
  void add(const c10::IValue& value) {
    if (value.isTensor()) return add(value.toTensor());
    if (value.isInt()) return add(value.toInt());
    if (value.isBool()) return add(value.toBool());
    if (value.isDouble()) return add(value.toDouble());
    if (value.isList()) return add(value.toListRef());
    if (value.isString()) return add(Words(value.toStringRef().begin(), value.toStringRef().end()));
    is_valid &= value.isNone();
    words.push_back(0);
  }
};

struct Hash : std::hash<std::string_view> {
  using is_transparent = void;  // A lookup then needs no copy of the key.
};
std::mutex guard;
std::unordered_map<std::string, std::shared_ptr<const Decision>, Hash, std::equal_to<>> decisions;
thread_local const Key* missing;  // of the call that is on its way to Python

std::shared_ptr<const Decision> find(const Key& key) {
  std::lock_guard<std::mutex> lock(guard);
  auto found = key.is_valid ? decisions.find(key.bytes()) : decisions.end();
  return found == decisions.end() ? nullptr : found->second;
}

// It makes a call as Python decided. Python gets a call that it has not decided, or that no key describes.
struct Kernel : c10::OperatorKernel {
  struct Place {
    int64_t owner;  // Python's id of the op's or the override's class
    c10::SafeKernelFunction python;
    std::optional<c10::SafeKernelFunction>
        torchs;  // Without one, a call that is torch's goes to the next dispatch key.
    c10::DispatchKey key;
    std::optional<c10::DispatchKey> backend;  // It is set at the autograd key of our own ops.
  };
  explicit Kernel(Place given) : place(std::make_shared<const Place>(std::move(given))) {}
  std::shared_ptr<const Place> place;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto own = place;  // Another thread may turn the switch off, which frees this kernel.
    size_t count = op.schema().arguments().size();
    Arguments arguments = torch::jit::last(*stack, count);
    bool is_plain = !own->backend || (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId() == own->backend;
    bool writes_last = op.schema().arguments().back().is_out();
    int64_t need_gradients = 0;  // a bit for each argument
    for (size_t at = 0; is_plain && at < count; at++) {
      if (!is_tensor(arguments[at])) continue;
      const at::Tensor& t = arguments[at].toTensor();
      if (writes_last && at + 1 < count && t.is_alias_of(arguments.back().toTensor())) is_plain = false;
      if (own->backend && t._fw_grad(0).defined()) is_plain = false;
      if (own->backend && t.requires_grad() && at::GradMode::is_enabled()) need_gradients |= int64_t(1) << at;
    }
    Key key(own->owner, need_gradients);
    key.is_valid &= is_plain;
    for (const c10::IValue& value : arguments) key.add(value);
    auto decision = find(key);

    if (!decision || decision->kind == PYTHON || (decision->kind == PLAN && !decision->run(*stack, count))) {
      missing = key.is_valid && !decision ? &key : nullptr;
      auto forget = c10::make_scope_exit([] { missing = nullptr; });
      return own->python.callBoxed(op, keys, stack);
    }
    decision->tally();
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

// torch has no public way to call a kernel that it has handed out without boxing. An explicit instantiation may name a
// private member.
const c10::KernelFunction& unboxed(const c10::SafeKernelFunction& kernel);
template <auto member>
struct Unboxed {
  friend const c10::KernelFunction& unboxed(const c10::SafeKernelFunction& kernel) { return kernel.*member; }
};
template struct Unboxed<&c10::SafeKernelFunction::kernel_>;

// Boxing a call takes microseconds, partly since holding a tensor takes Python's lock. This stands before a `Kernel`,
// and spares that for the calls that are left to torch.
template <class Result, class... Args>
torch::CppFunction shortcut(const Kernel::Place& place, Result (*signature)(Args...)) {
  auto boxed = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(place));
  auto shared = std::make_shared<const std::pair<Kernel::Place, c10::KernelFunction>>(place, boxed);
  return torch::CppFunction([shared](c10::DispatchKeySet keys, Args... args) -> Result {
    auto own = shared;  // as in `Kernel`
    Key key(own->first.owner, 0);
    (key.add(args), ...);
    auto decision = find(key);
    bool is_torchs = decision && decision->kind == TORCH;
    if (is_torchs) decision->tally();
    const c10::KernelFunction& kernel = is_torchs ? unboxed(*own->first.torchs) : own->second;
    return kernel.call<Result, Args...>(own->first.python.opHandle(), keys, args...);
  });
}

// A shortcut if the op is one of `Ops`, which models call many times a step.
template <class... Ops>
torch::CppFunction kernel_for(const Kernel::Place& place) {
  std::optional<torch::CppFunction> found;
  auto consider = [&]<class Op>() {
    if (place.torchs && place.python.opHandle().operator_name() == c10::OperatorName(Op::name, Op::overload_name))
      found = shortcut(place, static_cast<typename Op::schema*>(nullptr));
  };
  (consider.template operator()<Ops>(), ...);
  return found ? std::move(*found) : torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(place));
}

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

void put(torch::Library* library, const std::string& op, c10::DispatchKey key, torch::CppFunction kernel) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // torch would warn that a kernel is replaced.
  } silence;
  c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  library->impl(op.c_str(), torch::dispatch(key, std::move(kernel)));
}

extern "C" {

void connect(decltype(Driver::stream) stream, decltype(Driver::play) play) { driver = {stream, play}; }

// Call it before the Python kernel is registered, and `install` after. At BackendSelect, torch has no kernel.
void* torchs_kernel(const char* op, const char* overload, const char* key_name) {
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  if (key == c10::DispatchKey::BackendSelect) return new std::optional<c10::SafeKernelFunction>();
  return new std::optional(kernel_of(op, overload, key));
}

void* install(const char* op, const char* overload, const char* key_name, int64_t owner,
              std::optional<c10::SafeKernelFunction>* torchs) {
  using namespace at::_ops;
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  auto kernel =
      kernel_for<mm, bmm, addmm, convolution, convolution_backward, native_layer_norm, native_layer_norm_backward,
                 scaled_dot_product_attention, _scaled_dot_product_efficient_attention>(
          {owner, kernel_of(op, overload, key), *torchs, key});
  delete torchs;
  auto library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  put(library, std::string(op) + (*overload ? "." : "") + overload, key, std::move(kernel));
  return library;
}

void uninstall(torch::Library* library) { delete library; }

// It stands at autograd's key, and for inference mode at the backend's.
void serve(const char* op, const char* backend_name, int64_t owner, bool autocasts) {
  static auto* library = new torch::Library(torch::Library::IMPL, "hwsel", std::nullopt, __FILE__, __LINE__);
  std::string name = backend_name;
  c10::DispatchKey backend = c10::parseDispatchKey(name), autograd = c10::parseDispatchKey("Autograd" + name);
  put(library, op, autograd, kernel_for<>({owner, kernel_of(op, "", autograd), {}, autograd, backend}));
  put(library, op, backend, kernel_for<>({owner, kernel_of(op, "", backend), {}, backend}));
  auto cast = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Cast>(c10::dispatchKeyToDeviceType(backend)));
  if (autocasts) put(library, op, c10::parseDispatchKey("Autocast" + name), std::move(cast));
}

// The key lasts until the Python kernel returns.
const Key* take_key() { return std::exchange(missing, nullptr); }

// It returns the number of entries.
int store(const Key* key, const int64_t* words, int64_t* count) {
  auto decision = std::make_shared<const Decision>(Reader{words}, count);
  std::lock_guard<std::mutex> lock(guard);
  decisions[std::string(key->bytes())] = std::move(decision);
  return decisions.size();
}

void clear() {
  std::lock_guard<std::mutex> lock(guard);
  decisions.clear();
}
}

}  // namespace hwsel
