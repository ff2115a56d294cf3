// The C++ dispatch cache. It stands before a Python kernel, an override's or one of our own ops', and keeps what Python
// decided for each key. _dispatch/cpp.py builds it and packs those decisions.

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/native_layer_norm_backward_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <bit>
#include <mutex>

#include "describer.h"
#include "node.h"

namespace hwsel {

using Key = std::string;

std::mutex guard;
std::unordered_map<Key, std::shared_ptr<const Decision>> decisions;
thread_local const Key* missing;  // of the call that is on its way to Python

// The calls that were last left to torch for a lasting reason, by a hash of their arguments. Building and finding a
// whole key would cost a step that is bound by the host about 3%. If two hashes clash, torch gets a call that we might
// have won.
struct Refusal {
  std::atomic<uint64_t> hash;
  std::atomic<int64_t*> count;
} refusals[4096];
thread_local uint64_t hash_of_call;  // from `shortcut`, for the `Kernel` that it calls

void tally(int64_t* count) {
  if (count) __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
}

// It makes a call as Python decided. Python gets a call that it has not decided, or that no key describes.
struct Kernel : c10::OperatorKernel {
  struct Place {
    int64_t owner;  // Python's id of the op's or the override's class
    c10::SafeKernelFunction python;
    std::optional<c10::SafeKernelFunction> torchs;  // Without one, torch's calls go to the next dispatch key.
    c10::DispatchKey key;
    std::optional<c10::DispatchKey> backend;  // It is set at the autograd key of our own ops.
  };
  explicit Kernel(Place given) : place(std::make_shared<const Place>(std::move(given))) {}
  std::shared_ptr<const Place> place;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto own = place;  // Another thread may turn the switch off, which frees this kernel.
    uint64_t hash = std::exchange(hash_of_call, 0);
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
    Key key;
    key.reserve(1024);
    Describer describer{[&](int64_t word) { key.append(reinterpret_cast<const char*>(&word), 8); }};
    const at::Context& switches = at::globalContext();
    describer.put(own->owner, need_gradients, switches.userEnabledCuDNN());
    for (at::Float32Op kind : {at::Float32Op::MATMUL, at::Float32Op::CONV})
      describer.put(switches.float32Precision(at::Float32Backend::CUDA, kind));
    for (const c10::IValue& value : arguments) describer.add(value);
    bool has_key = is_plain && describer.is_valid;
    std::shared_ptr<const Decision> decision;
    if (std::lock_guard<std::mutex> lock(guard); has_key)
      if (auto found = decisions.find(key); found != decisions.end()) decision = found->second;

    if (!decision || decision->kind == PYTHON || (decision->kind == PLAN && !decision->run(*stack, count))) {
      missing = has_key && !decision ? &key : nullptr;
      auto forget = c10::make_scope_exit([] { missing = nullptr; });
      return own->python.callBoxed(op, keys, stack);
    }
    tally(decision->count);
    if (hash && decision->is_lasting) {
      refusals[hash % std::size(refusals)].count = decision->count;
      refusals[hash % std::size(refusals)].hash = hash;
    }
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
    uint64_t hash = own->first.owner;
    Describer describer{[&](int64_t word) { hash = std::rotl((hash ^ word) * 0x9E3779B97F4A7C15, 32); }};
    (describer.add(args), ...);
    const Refusal& refusal = refusals[hash % std::size(refusals)];
    bool is_torchs = describer.is_valid && refusal.hash == hash;
    is_torchs ? tally(refusal.count) : void(hash_of_call = hash);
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
  decisions[*key] = std::move(decision);
  return decisions.size();
}

void clear() {
  std::lock_guard<std::mutex> lock(guard);
  decisions.clear();
  for (Refusal& refusal : refusals) refusal.hash = 0;
}
}

}  // namespace hwsel
