// Recording a formula for reverse mode, as ATen's operators do, without the cost of Python.
#pragma once

// Without this, the header would bring in every operator of ATen, and double the time of a build.
#define AT_PER_OPERATOR_HEADERS
#include <torch/csrc/autograd/function.h>
#undef AT_PER_OPERATOR_HEADERS

#include <mutex>

#include "dispatch.h"

namespace runtime {

using torch::autograd::variable_list;

// Calls the operator that takes the results' gradients and the arguments, and gives a gradient for
// each tensor among those.
struct FormulaNode final : torch::autograd::Node {
  FormulaNode(c10::OperatorHandle backward, c10::ArrayRef<c10::IValue> given,
              const std::vector<size_t>& tensors)
      : backward(backward), arguments(given.vec()), tensors(tensors) {
    saved.reserve(tensors.size());
    for (const size_t index : tensors) {
      const c10::IValue value = std::exchange(arguments[index], {});
      const at::Tensor tensor = value.isNone() ? at::Tensor() : value.toTensor();
      using torch::autograd::Edge;
      add_next_edge(tensor.defined() ? torch::autograd::impl::gradient_edge(tensor) : Edge());
      saved.emplace_back(tensor, /*is_output=*/false);
    }
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto is_defined = [](const at::Tensor& tensor) { return tensor.defined(); };
    const auto or_none = [](const at::Tensor& x) { return x.defined() ? x : c10::IValue(); };
    variable_list results(tensors.size());
    if (std::none_of(grads.begin(), grads.end(), is_defined)) return results;

    Stack stack;
    for (const at::Tensor& grad : grads) stack.push_back(or_none(grad));
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    for (size_t n = 0; n < tensors.size(); ++n) {
      stack[grads.size() + tensors[n]] = or_none(saved[n].unpack());
    }
    backward.callBoxed(stack);
    for (size_t n = 0; n < tensors.size(); ++n) {
      if (task_should_compute_output(n)) results[n] = stack[n].toTensor();
    }
    return results;
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& variable : saved) variable.reset_data();
  }

  std::string name() const override { return backward.schema().name(); }

  const c10::OperatorHandle backward;
  Stack arguments;                     // with None for each tensor
  const std::vector<size_t>& tensors;  // their positions, which the kernel holds for ever
  std::vector<torch::autograd::SavedVariable> saved;
};

// Older versions of PyTorch hold a node by a `shared_ptr`, and newer ones by an `intrusive_ptr`.
template <class Node, class Pointer = decltype(torch::autograd::Edge::function), class... Arguments>
Pointer make_node(const Arguments&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return Pointer(new Node(arguments...), [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>(arguments...);
  }
}

// The autograd kernel of a formula's functional variant. Forward mode is left to the gate.
struct FormulaRecorder final : c10::OperatorKernel {
  FormulaRecorder(std::string backward, std::vector<size_t> tensors)
      : backward_name(std::move(backward)), tensors(std::move(tensors)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const auto needs_gradient = [](const at::Tensor& tensor) { return tensor.requires_grad(); };
    const bool records = c10::GradMode::is_enabled() && any_tensor(arguments, needs_gradient);
    if (!records || any_tensor(arguments, has_tangent)) return autograd_gate(op, keys, stack);

    std::call_once(found, [&] {
      const std::string& own = op.schema().name();
      const std::string name = own.substr(0, own.rfind(':') + 1) + backward_name;
      backward = c10::Dispatcher::singleton().findSchemaOrThrow(
          name.c_str(), op.schema().overload_name().c_str());
    });
    const auto node = make_node<FormulaNode>(*backward, arguments, tensors);
    run_below_autograd(op, keys, stack);
    for (const c10::IValue& value : torch::jit::last(*stack, op.schema().returns().size())) {
      const at::Tensor& result = value.toTensor();
      torch::autograd::impl::set_gradient_edge(result, {node, node->add_input_metadata(result)});
    }
  }

  const std::string backward_name;
  const std::vector<size_t> tensors;
  std::once_flag found;
  std::optional<c10::OperatorHandle> backward;
};

}  // namespace runtime
