// The part of a key that comes from a call's arguments.
#pragma once

#include <ranges>

#include "decision.h"

namespace hwsel {

// It hands `take` the words that describe each argument, as in `Call.cache_key`. Each starts with a number for its
// kind.
template <class Take>
struct Describer {
  Take take;
  bool is_valid = !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PythonDispatcher);

  void put(auto... words) { (take(int64_t(words)), ...); }
  void add(const at::Tensor& t) {
    if (!t.defined()) return put(0);
    is_valid &= t.has_storage() && !t.is_nested() && !t.unsafeGetTensorImpl()->is_python_dispatch();
    if (!is_valid) return;
    put(1, t.dim(), t.scalar_type(), t.get_device(), reinterpret_cast<uint64_t>(t.const_data_ptr()) % 16 == 0);
    for (int64_t size : t.sizes()) put(size);
    for (int64_t stride : t.strides()) put(stride);
  }
  void add(int64_t number) { put(2, number); }
  void add(bool flag) { put(3, flag); }
  void add(double real) { put(4, real < 0, real > 0, real < 1, real > 1); }
  void add(const c10::SymInt& number) {
    number.is_heap_allocated() ? void(is_valid = false) : add(number.expect_int());
  }
  void add(std::ranges::sized_range auto const& list) {
    put(5, list.size());
    for (const auto& item : list) add(item);
  }
  template <class T>
  void add(const std::optional<T>& value) {
    value ? add(*value) : put(0);
  }
  void add(at::OptionalSymIntArrayRef list) { list ? add(*list) : put(0); }
  void add(const at::Scalar& number) { add(c10::IValue(number)); }
  void add(const c10::IValue& value) {
    if (value.isTensor()) return add(value.toTensor());
    if (value.isInt()) return add(value.toInt());
    if (value.isBool()) return add(value.toBool());
    if (value.isDouble()) return add(value.toDouble());
    if (value.isList()) return add(value.toListRef());
    if (value.isString()) return add(Words(value.toStringRef().begin(), value.toStringRef().end()));
    is_valid &= value.isNone();
    put(0);
  }
};

}  // namespace hwsel
