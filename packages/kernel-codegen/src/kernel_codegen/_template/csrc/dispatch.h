// What every operator shares: its three variants, their registration, and the autograd gate.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <functional>
#include <string>

// From <ATen/native/Resize.h>, which takes seconds to compile.
namespace at::native {
TORCH_API bool resize_output(const Tensor& output, IntArrayRef shape);
}

namespace runtime {

using torch::jit::Stack;

enum class Variant { Functional, InPlace, Out };

// Whether `test` holds for a tensor among the values, which may be lists of tensors.
template <class Test>
bool any_tensor(c10::ArrayRef<c10::IValue> values, const Test& test) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined() && test(value.toTensor())) return true;
    if (value.isList() && any_tensor(value.toListRef(), test)) return true;
  }
  return false;
}

// One call of any variant. A kernel reads its arguments, and delivers each result in order.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Variant variant, int outputs, Stack& stack)
      : op_(op), variant_(variant), outputs_(outputs), stack_(stack),
        start_(stack.size() - op.schema().arguments().size()), end_(stack.size()) {}

  const std::string& name() const { return op_.schema().name(); }
  Variant variant() const { return variant_; }
  const c10::IValue& operator[](size_t index) const { return stack_[start_ + index]; }

  // The arguments other than the out tensors.
  c10::ArrayRef<c10::IValue> inputs() const {
    const size_t outs = variant_ == Variant::Out ? outputs_ : 0;
    return c10::ArrayRef<c10::IValue>(stack_).slice(start_, end_ - start_ - outs);
  }

  // The device of the inputs. As in PyTorch, a CPU tensor of no dimensions may join any other.
  std::optional<at::Device> device() const {
    std::optional<at::Device> found;
    const auto differs = [&](const at::Tensor& input) {
      if (input.is_cpu() && input.dim() == 0) return false;
      if (!found) found = input.device();
      return *found != input.device();
    };
    TORCH_CHECK(!any_tensor(inputs(), differs), name(),
                ": expected all tensors to be on the same device, but only some are on ", *found);
    return found;
  }

  // The caller's tensor for a result. It is undefined in the functional variant.
  at::Tensor destination(int output) const {
    if (variant_ == Variant::Functional) return {};
    return stack_[variant_ == Variant::InPlace ? start_ : end_ - outputs_ + output].toTensor();
  }

  // Checks that a destination suits its result, and resizes an out tensor.
  void fit(const at::Tensor& destination, at::IntArrayRef sizes, at::Device device) const {
    TORCH_CHECK(destination.device() == device, name(), ": the result is on ", device,
                ", but the tensor to hold it is on ", destination.device());
    if (variant_ == Variant::Out) at::native::resize_output(destination, sizes);
    TORCH_CHECK(destination.sizes() == sizes, name(), ": the result has shape ", sizes,
                ", but the tensor to hold it has shape ", destination.sizes());
  }

  // Returns the result, or copies it to its destination unless it was computed there.
  void deliver(int output, const at::Tensor& result) {
    if (variant_ == Variant::Functional) return results_.push_back(result);
    const at::Tensor target = destination(output);
    if (target.is_same(result)) return;
    TORCH_CHECK(c10::canCast(result.scalar_type(), target.scalar_type()), name(), ": result type ",
                result.scalar_type(), " can't be cast to the output type ", target.scalar_type());
    fit(target, result.sizes(), result.device());
    target.copy_(result);
  }

  // Replaces the arguments on the stack with the results.
  void finish() {
    stack_.resize(start_);
    for (at::Tensor& result : results_) stack_.emplace_back(std::move(result));
  }

 private:
  const c10::OperatorHandle& op_;
  Variant variant_;
  int outputs_;
  Stack& stack_;
  size_t start_, end_;
  c10::SmallVector<at::Tensor, 4> results_;
};

inline bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }

inline void run_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset);
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// Derivatives are written in Python, under the key AutogradOther. Only a call that needs one, in
// reverse or in forward mode, pays for going there.
inline void autograd_gate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const bool records = c10::GradMode::is_enabled();
  const auto is_differentiated = [records](const at::Tensor& tensor) {
    return (records && tensor.requires_grad()) || has_tangent(tensor);
  };
  if (any_tensor(torch::jit::last(*stack, op.schema().arguments().size()), is_differentiated)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::AutogradOther, *stack);
  }
  run_below_autograd(op, keys, stack);
}

// Without this, a backward pass would not notice that a tensor it saved has been overwritten.
inline void bump_versions(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto& arguments = op.schema().arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!arguments[index].alias_info()) continue;
    const at::Tensor& written = torch::jit::peek(*stack, index, arguments.size()).toTensor();
    written.unsafeGetTensorImpl()->bump_version();
  }
  const c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

using Kernel = std::function<void(Call&)>;

// Registers the variants of one operator, whose schemas Python has defined.
class Operator {
 public:
  // A variant that does not exist has an empty name.
  struct Names {
    std::string functional, in_place, out;
  };

  static torch::CppFunction gate() {
    return torch::CppFunction::makeFromBoxedFunction<autograd_gate>();
  }

  // `autograd` is the functional variant's kernel for that key.
  Operator(torch::Library& library, int outputs, const Names& names,
           torch::CppFunction autograd = gate())
      : library_(library), outputs_(outputs) {
    add(Variant::Functional, names.functional, std::move(autograd));
    add(Variant::InPlace, names.in_place, gate());
    add(Variant::Out, names.out, gate());
  }

  Operator& on(c10::DispatchKey key, const Kernel& kernel) {
    for (const auto& [variant, name] : variants_) {
      auto boxed = std::make_unique<Boxed>(kernel, variant, outputs_);
      impl(name, key, torch::CppFunction::makeFromBoxedFunctor(std::move(boxed)));
    }
    return *this;
  }

 private:
  struct Boxed final : c10::OperatorKernel {
    Boxed(Kernel kernel, Variant variant, int outputs)
        : kernel(std::move(kernel)), variant(variant), outputs(outputs) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
      Call call(op, variant, outputs, *stack);
      kernel(call);
      call.finish();
    }

    Kernel kernel;
    Variant variant;
    int outputs;
  };

  void add(Variant variant, const std::string& name, torch::CppFunction autograd) {
    using torch::CppFunction;
    if (name.empty()) return;
    variants_.emplace_back(variant, name);
    impl(name, c10::DispatchKey::Autograd, std::move(autograd));
    if (variant == Variant::Functional) return;
    impl(name, c10::DispatchKey::ADInplaceOrView,
         CppFunction::makeFromBoxedFunction<bump_versions>());
  }

  void impl(const std::string& name, c10::DispatchKey key, torch::CppFunction function) {
    library_.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  }

  torch::Library& library_;
  int outputs_;
  std::vector<std::pair<Variant, std::string>> variants_;
};

void register_operators(torch::Library& library);

}  // namespace runtime

// Python calls this once, through ctypes. It returns null, or the reason for a failure.
extern "C" __attribute__((visibility("default"))) const char* register_kernels(const char* space) {
  static std::string failure;
  try {
    // The registrations last as long as the library object, which is never freed.
    runtime::register_operators(
        *new torch::Library(torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__));
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  }
}
