// The autograd node of every op, as in _dispatch/autograd.py.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "decision.h"

namespace hwsel {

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

}  // namespace hwsel
