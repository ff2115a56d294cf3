// Stands in front of a Python kernel, an override's or one of our own ops', and repeats what that did for a call
// of the same layout. front.py builds it. hwsel_kernels/runtime/tape.py writes the tapes that it plays.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/custom_function.h>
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
  Words tape;  // empty if the call is torch's; for a layer that needs gradients, one `Saves`
  // A call may have a lean tape too, for when there is no room for this workspace beside its result.
  Words lean;
  int64_t workspace = 0, result = 0;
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
  for (at::Float32Op op : {at::Float32Op::MATMUL, at::Float32Op::CONV}) {
    at::Float32Precision precision = switches.float32Precision(at::Float32Backend::CUDA, op);
    add(key, int64_t(precision == at::Float32Precision::NONE ? at::Float32Precision::IEEE : precision));
  }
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
      add(key, 2 | value.isBool() << 8);
      add(key, value.isInt() ? value.toInt() : value.toBool());
    } else if (value.isDouble()) {
      double real = value.toDouble();  // a tape takes its value from the call, so a momentum may change at each step
      add(key, 3 | (real == 0) << 8 | (real == 1) << 9 | (real > 0) << 10);
    } else if (value.isList()) {
      add(key, 4 | value.toListRef().size() << 8);
      for (const c10::IValue& item : value.toListRef()) {
        if (!item.isInt() && !item.isBool()) return false;
        add(key, item.isInt() ? item.toInt() : item.toBool());
      }
    } else if (value.isString()) {
      add(key, 6 | value.toStringRef().size() << 8);
      key += value.toStringRef();
    } else if (value.isNone() || value.isTensor()) {
      add(key, 5);
    } else {
      return false;
    }
  }
  return true;
}

// As memory.py decides it.
bool has_room(const Verdict& verdict, const c10::IValue& operand) {
  if (!verdict.workspace) return true;
  auto bytes = at::accelerator::getDeviceStats(operand.toTensor().get_device()).allocated_bytes[0];
  int64_t torchs = bytes.current + verdict.result;
  return torchs + verdict.workspace <= std::max(bytes.peak, torchs + torchs / 20);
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
  const int64_t *results = word, *scalars = results + 1 + *results;
  word = scalars + 2 + 2 * *scalars;
  Words patched(word, *scalars ? word + word[-1] : word);
  for (int64_t left = *scalars++; left; left--, scalars += 2) {
    float real = torch::jit::peek(stack, scalars[1], count).toDouble();
    std::memcpy(&patched[scalars[0]], &real, sizeof(real));
    word = patched.data();
  }
  torch::jit::drop(stack, count);
  for (int64_t left = *results++; left; left--, results++)
    stack.emplace_back(*results < 0 ? at::Tensor() : tensors[*results]);
  if (!*word) return true;
  void* stream;
  int failure = driver.stream(device.index(), &stream);
  if (!failure) failure = driver.play(word, addresses.data(), device.index(), stream);
  TORCH_CHECK(!failure, "CUDA error ", failure, " in an hwsel kernel");
  return true;
}

// One call, and what Python said of such calls.
struct Call {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  size_t count = op.schema().arguments().size();
  std::string key;
  std::shared_ptr<const Verdict> verdict;

  Arguments arguments() const { return torch::jit::last(stack, count); }

  // Whether there is a way without Python. `name` is of what judges.
  bool is_known(const std::string& name) {
    key.reserve(512);
    if (!describe(key += name, op.schema(), arguments())) {
      key.clear();
      return false;
    }
    std::lock_guard<std::mutex> lock(guard);
    if (auto found = verdicts.find(key); found != verdicts.end()) verdict = found->second;
    return verdict && verdict->count;
  }

  void tally() { __atomic_fetch_add(verdict->count, 1, __ATOMIC_RELAXED); }

  void ask(const c10::SafeKernelFunction& python) {
    struct Restore {
      const std::string* outer = asked;
      ~Restore() { asked = outer; }
    } restore;
    asked = key.empty() || verdict ? nullptr : &key;
    python.callBoxed(op, keys, &stack);
  }
};

struct Kernels {
  std::string name;
  c10::SafeKernelFunction torchs, python;
};

struct Override : c10::OperatorKernel {
  std::shared_ptr<const Kernels> kernels;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    auto own = kernels;  // another thread may turn the switch off
    Call call{op, keys, *stack};
    if (!call.is_known(own->name)) return call.ask(own->python);
    const Verdict& verdict = *call.verdict;
    const Words& tape = has_room(verdict, call.arguments()[0]) ? verdict.tape : verdict.lean;
    if (verdict.workspace && tape.empty()) {  // only the other one has been recorded
      call.verdict = nullptr;
      return call.ask(own->python);
    }
    if (!tape.empty() && !play(tape.data(), *stack, call.count)) return call.ask(own->python);
    call.tally();
    if (tape.empty()) own->torchs.callBoxed(op, keys, stack);
  }
};

enum Saves { NOTHING, OUTPUT, INPUT };  // of the activation, for its backward

c10::OperatorHandle named(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

}  // namespace

namespace hwsel {

// The autograd node of linear and conv2d. It only calls the ops that layer.py names.
struct Layer : torch::autograd::Function<Layer> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(Context* ctx, const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, const Call* call) {
    int64_t saves = call->verdict->tape[0];
    std::string stem = "hwsel::_" + call->op.schema().name().substr(sizeof("hwsel::") - 1);
    torch::jit::Stack stack = call->arguments().vec();
    c10::impl::GenericList settings(c10::AnyType::get());
    for (size_t at = 3; at < stack.size(); at++) settings.push_back(stack[at]);
    (saves == INPUT ? named(stem + "_keeping_input") : call->op).callBoxed(stack);
    Tensors results;
    for (const c10::IValue& value : stack) results.push_back(value.toTensor());
    // As `for_backward` does: a linear layer keeps a factor only for the other one's gradient.
    bool keeps_both = stem != "hwsel::_linear";
    ctx->save_for_backward({keeps_both || weight.requires_grad() ? x : at::Tensor(),
                            keeps_both || x.requires_grad() ? weight : at::Tensor(),
                            saves == NOTHING ? at::Tensor() : results.back()});
    ctx->set_materialize_grads(false);
    ctx->saved_data["op"] = stem + "_gradients";
    ctx->saved_data["settings"] = std::move(settings);
    ctx->saved_data["has_bias"] = bias.has_value() && bias->defined();
    return results;
  }

  static Tensors backward(Context* ctx, Tensors grads) {
    grads.resize(2);  // the result's, and that of the activation's input
    if (!grads[0].defined() && !grads[1].defined()) return Tensors(4);
    if (!grads[0].defined()) grads[0] = at::zeros_like(grads[1]);
    Tensors saved = ctx->get_saved_variables();
    auto optional = [](const at::Tensor& t) { return t.defined() ? c10::IValue(t) : c10::IValue(); };
    bool has_bias = ctx->saved_data["has_bias"].toBool();
    std::array<bool, 3> needs{ctx->needs_input_grad(0), ctx->needs_input_grad(1), has_bias && ctx->needs_input_grad(2)};
    Arguments settings = ctx->saved_data["settings"].toListRef();
    torch::jit::Stack stack{grads[0],           optional(grads[1]), optional(saved[2]), needs,
                            optional(saved[0]), optional(saved[1]), c10::IValue()};
    stack.insert(stack.end(), settings.begin(), settings.end());
    named(ctx->saved_data["op"].toStringRef()).callBoxed(stack);
    Tensors found;
    for (const c10::IValue& value : stack) found.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
    if (at::Tensor inner = std::move(found[3]); inner.defined())  // a convolution that leaves the rest to ATen
      std::tie(found[0], found[1], std::ignore) = at::convolution_backward(
          inner, saved[0], saved[1], std::nullopt, settings[0].toDimVector(), settings[1].toDimVector(),
          settings[2].toDimVector(), false, {0, 0}, settings[3].toInt(), {needs[0], needs[1], false});
    return found;
  }
};

}  // namespace hwsel

namespace {

// It stands at autograd's key, and for inference mode at the backend's.
struct Own : c10::OperatorKernel {
  Own(c10::SafeKernelFunction python, c10::DispatchKey backend, bool is_autograd)
      : python(python), backend(backend), is_autograd(is_autograd) {}
  c10::SafeKernelFunction python;
  c10::DispatchKey backend;
  bool is_autograd;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    Call call{op, keys, *stack};
    bool is_plain = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId() == backend, needs_grad = false;
    for (const c10::IValue& value : call.arguments()) {
      if (!is_autograd || !is_plain || !value.isTensor() || !value.toTensor().defined()) continue;
      is_plain = !value.toTensor()._fw_grad(0).defined();
      needs_grad |= value.toTensor().requires_grad() && at::GradMode::is_enabled();
    }
    if (!is_plain || !call.is_known(op.schema().name() + (needs_grad ? "+\n" : "\n"))) return call.ask(python);
    if (needs_grad) {
      Arguments given = call.arguments();
      auto bias = given[2].toOptional<at::Tensor>();
      auto out = hwsel::Layer::apply(given[0].toTensor(), given[1].toTensor(), bias, &call)[0];
      torch::jit::drop(*stack, call.count);
      stack->emplace_back(std::move(out));
    } else if (!play(call.verdict->tape.data(), *stack, call.count)) {
      return call.ask(python);
    }
    call.tally();
  }
};

// As `Op.autocast` does.
struct Cast : c10::OperatorKernel {
  explicit Cast(c10::DeviceType device) : device(device) {}
  c10::DeviceType device;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard off(at::autocast::get_autocast_dispatch_key_from_device_type(device));
    for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); value++) {
      if (!value->isTensor() || !value->toTensor().defined() || value->toTensor().device().type() != device) continue;
      c10::ScalarType type = value->toTensor().scalar_type();
      if (type == c10::kHalf || type == c10::kBFloat16 || type == c10::kFloat)
        *value = value->toTensor().to(at::autocast::get_autocast_dtype(device));
    }
    op.callBoxed(stack);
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
  auto front = std::make_unique<Override>();
  front->kernels.reset(new Kernels{std::string(name) + '\n', *torchs, kernel_of(op, overload, backend)});
  delete torchs;
  auto library = new torch::Library(torch::Library::IMPL, "aten", c10::parseDispatchKey(backend), __FILE__, __LINE__);
  std::string full = std::string(op) + (*overload ? "." : "") + overload;
  library->impl(full.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(front)));
  return library;
}

void serve(const char* op, const char* backend, bool autocasts) {
  static auto* library = new torch::Library(torch::Library::IMPL, "hwsel", std::nullopt, __FILE__, __LINE__);
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // that a kernel is replaced
  } silence;
  c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  auto stand = [&](const std::string& key, auto kernel) {
    auto function = torch::CppFunction::makeFromBoxedFunctor(std::move(kernel));
    library->impl(op, torch::dispatch(c10::parseDispatchKey(key), std::move(function)));
  };
  std::string name = backend, autograd = "Autograd" + name;
  c10::DispatchKey dense = c10::parseDispatchKey(name);
  stand(autograd, std::make_unique<Own>(kernel_of(op, "", autograd.c_str()), dense, true));
  stand(name, std::make_unique<Own>(kernel_of(op, "", backend), dense, false));
  if (autocasts) stand("Autocast" + name, std::make_unique<Cast>(c10::dispatchKeyToDeviceType(dense)));
}

void uninstall(torch::Library* library) { delete library; }

bool is_asking() { return asked; }

// Of the call that this thread is judging. Each repeat adds one to `count`.
void remember(int64_t* count, const int64_t* tape, size_t words, int64_t workspace, int64_t result, int64_t is_lean) {
  std::lock_guard<std::mutex> lock(guard);
  if (verdicts.size() >= MOST_VERDICTS) verdicts.clear();
  if (!asked) return;
  auto& kept = verdicts[*asked];
  Verdict verdict = kept && workspace ? *kept : Verdict{};
  (is_lean ? verdict.lean : verdict.tape).assign(tape, tape + words);
  verdict.count = count, verdict.workspace = workspace, verdict.result = result;
  kept = std::make_shared<const Verdict>(std::move(verdict));
  asked = nullptr;
}
}
