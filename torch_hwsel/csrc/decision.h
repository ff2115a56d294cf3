// What Python decided for a key, as _dispatch/cpp.py packs it, and how to run a plan.
#pragma once

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/bit_cast.h>

namespace hwsel {

using Words = std::vector<int64_t>;
using Arguments = c10::ArrayRef<c10::IValue>;
using torch::jit::Stack;

// These two are as in cpp.py.
enum Kind { PYTHON, TORCH, PLAN, NODE };
enum Tag { NONE, SLOT, INT, BOOL, INTS, BOOLS };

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
                                : at::empty_strided(sizes, strides, c10::ScalarType(dtype), c10::kStrided, device, false));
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
      if (values[at].isDouble()) slots[at] = c10::bit_cast<uint32_t>(float(values[at].toDouble()));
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
  bool is_lasting = false;  // whether it is for torch, however torch's switches are set

  Decision(Reader read, int64_t* count) : kind(read.word()), count(count) {
    for (int64_t left = kind == PLAN ? read.word() : 0; left; left--) plans.emplace_back(read);
    if (kind == TORCH) is_lasting = read.word();
    if (kind == NODE) forward = read.op(), backward = read.op(), is_saved = read.list(), differentiable = read.word();
  }

  bool run(Stack& stack, size_t count) const {
    if (plans.size() == 1) return plans[0].run(stack, count);
    return (has_room(plans[0], plans[1]) && plans[0].run(stack, count)) || plans[1].run(stack, count);
  }
};

}  // namespace hwsel
