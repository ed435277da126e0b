// The operator around a formula: type promotion, broadcasting, outputs and threads.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include "dispatch.h"
#include "gradient.h"
#include "loops.h"
#include "stream.h"

namespace runtime {

// A formula for one type of input. Without a loop, the input becomes the default float type.
struct Overload {
  at::ScalarType input, result = at::ScalarType::Undefined;
  void (*cpu)(const Rows&, const Number*, Storage) = nullptr;
  const char* (*cuda)(const Grid&, const Number*, Storage) = nullptr;
};

template <class Formula>
Overload overload(at::ScalarType input, at::ScalarType result) {
#ifdef WITH_CUDA
  return {input, result, cpu_loop<Formula>, cuda_loop<Formula>};
#else
  return {input, result, cpu_loop<Formula>};
#endif
}

// A `Scalar` takes part in type promotion. A `float`, `int` or `bool` is only a `Number`.
// The loop gets another tensor in the place of an `Optional` one that is None. After its numbers, it
// gets whether each was given.
enum class Role { Tensor, Optional, Scalar, Number, Unused };

struct Elementwise {
  int outputs;
  std::vector<Role> roles;
  std::vector<Overload> overloads;
  std::string backward = {};  // the operator for its gradients, if C++ is to record them

  void operator()(Call& call) const {
    const Plan plan = plan_for(call);
    if (const at::Tensor* model = small_and_alike(call, plan)) {
      run_directly(call, plan, *model);
    } else {
      run_with_iterator(call, plan);
    }
  }

 private:
  // Fewer elements than this are not worth a thread.
  static constexpr int64_t grain = 32768;

  // The loop takes inputs of type `common` and gives `produced`. The operator gives `promised`.
  struct Plan {
    const Overload& loop;
    at::ScalarType common, produced, promised;
    c10::SmallVector<const at::Tensor*, 8> tensors = {};
    c10::SmallVector<Number, 4> numbers = {};
  };

  Plan plan_for(const Call& call) const {
    at::ScalarType common = common_type(call);
    if (!find(call, common).cpu) common = c10::get_default_dtype_as_scalartype();
    const Overload& loop = find(call, common);
    Plan plan{loop, common, loop.result, loop.result};
    if (c10::isFloatingType(loop.result) && c10::isFloatingType(common)) {
      plan.produced = plan.promised = common;
    } else if (c10::isFloatingType(loop.result)) {
      plan.promised = c10::get_default_dtype_as_scalartype();
    }
    const size_t required = std::find(roles.begin(), roles.end(), Role::Tensor) - roles.begin();
    for (size_t index = 0; index < roles.size(); ++index) {
      if (roles[index] == Role::Tensor || roles[index] == Role::Optional) {
        plan.tensors.push_back(&call[has_tensor(call, index) ? index : required].toTensor());
      } else if (roles[index] != Role::Unused) {
        const at::Scalar number = call[index].toScalar();
        plan.numbers.push_back({number.toDouble(), number.isFloatingPoint() ? 0 : number.toLong()});
      }
    }
    for (size_t index = 0; index < roles.size(); ++index) {
      if (roles[index] == Role::Optional) plan.numbers.push_back({0, has_tensor(call, index)});
    }
    return plan;
  }

  bool has_tensor(const Call& call, size_t index) const {
    if (roles[index] != Role::Optional) return roles[index] == Role::Tensor;
    return call[index].isTensor() && call[index].toTensor().defined();
  }

  // One of the inputs, if they need no iterator, which would cost more than the loop.
  static const at::Tensor* small_and_alike(const Call& call, const Plan& plan) {
    const at::Tensor* first = plan.tensors[0];
    if (call.variant() != Variant::Functional || plan.produced != plan.promised) return nullptr;
    for (const at::Tensor* tensor : plan.tensors) {
      const bool is_ready = tensor->is_cpu() && tensor->scalar_type() == plan.common;
      if (!is_ready || !tensor->is_contiguous() || tensor->sizes() != first->sizes()) return nullptr;
    }
    return first->numel() <= grain ? first : nullptr;
  }

  void run_directly(Call& call, const Plan& plan, const at::Tensor& model) const {
    c10::SmallVector<char*, 8> data;
    c10::SmallVector<int64_t, 16> strides;
    const auto add = [&](const at::Tensor& tensor) {
      data.push_back(static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())));
      strides.push_back(tensor.element_size());
    };
    for (int output = 0; output < outputs; ++output) {
      const at::Tensor result = at::detail::empty_cpu(model.sizes(), plan.produced);
      add(result);
      call.deliver(output, result);
    }
    for (const at::Tensor* tensor : plan.tensors) add(*tensor);
    strides.resize(2 * data.size());
    plan.loop.cpu({data.data(), strides.data(), model.numel(), 1}, plan.numbers.data(),
                  storage_of(plan.common));
  }

  void run_with_iterator(Call& call, const Plan& plan) const {
    const at::Device device = call.device().value_or(at::kCPU);
    const c10::OptionalDeviceGuard guard(device.is_cpu() ? std::nullopt : std::optional(device));
    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false).declare_static_dtype_and_device(plan.produced, device);
    for (int output = 0; output < outputs; ++output) {
      const at::Tensor destination = call.destination(output);
      const bool is_direct = destination.defined() && destination.device() == device &&
                             destination.scalar_type() == plan.produced &&
                             plan.produced == plan.promised;
      config.add_owned_output(is_direct ? destination : at::Tensor());
    }
    for (const at::Tensor* tensor : plan.tensors) {
      config.add_owned_const_input(converted(*tensor, plan.common, device));
    }
    at::TensorIterator iterator = config.build();
    if (iterator.numel() > 0) (device.is_cpu() ? run_on_cpu : run_on_cuda)(plan, iterator);
    for (int output = 0; output < outputs; ++output) {
      call.deliver(output, converted(iterator.output(output), plan.promised, device));
    }
  }

  at::ScalarType common_type(const Call& call) const {
    at::native::ResultTypeState state;
    for (size_t index = 0; index < roles.size(); ++index) {
      if (has_tensor(call, index)) {
        state = at::native::update_result_type_state(call[index].toTensor(), state);
      } else if (roles[index] == Role::Scalar) {
        state = at::native::update_result_type_state(call[index].toScalar(), state);
      }
    }
    return at::native::result_type(state);
  }

  const Overload& find(const Call& call, at::ScalarType type) const {
    const at::ScalarType computed = storage_of(type) == Storage::Native ? type : at::kFloat;
    for (const Overload& candidate : overloads) {
      if (candidate.input == computed) return candidate;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(false, call.name(), " is not implemented for ", type);
  }

  static Storage storage_of(at::ScalarType type) {
    if (type == at::kHalf) return Storage::Half;
    return type == at::kBFloat16 ? Storage::BFloat16 : Storage::Native;
  }

  static at::Tensor converted(const at::Tensor& tensor, at::ScalarType type, at::Device device) {
    const bool is_ready = tensor.scalar_type() == type && tensor.device() == device;
    return is_ready ? tensor : tensor.to(device, type);
  }

  static void run_on_cpu(const Plan& plan, at::TensorIterator& iterator) {
    const auto loop = [&](char** data, const int64_t* strides, int64_t length, int64_t count) {
      plan.loop.cpu({data, strides, length, count}, plan.numbers.data(), storage_of(plan.common));
    };
    iterator.for_each(at::TensorIteratorBase::loop2d_t(loop), grain);
  }

  static void run_on_cuda(const Plan& plan, at::TensorIterator& iterator) {
    TORCH_CHECK(plan.loop.cuda, "this library was built without CUDA, since nvcc was not found");
#ifdef WITH_CUDA
    TORCH_CHECK(iterator.ndim() <= Grid::max_rank, "more than ", Grid::max_rank, " strided axes");
    for (const at::TensorIterator& part : iterator.with_32bit_indexing()) {
      c10::SmallVector<char*, 8> data;
      c10::SmallVector<const int64_t*, 8> strides;
      for (int operand = 0; operand < part.ntensors(); ++operand) {
        data.push_back(static_cast<char*>(part.data_ptr(operand)));
        strides.push_back(part.strides(operand).data());
      }
      const Grid grid{data.data(), strides.data(), part.shape().data(), part.ndim(),
                      current_stream(iterator.output().device())};
      const char* failure = plan.loop.cuda(grid, plan.numbers.data(), storage_of(plan.common));
      TORCH_CHECK(!failure, "CUDA error: ", failure);
    }
#endif
  }
};

inline void add_formula(torch::Library& library, const Operator::Names& names,
                        const Elementwise& kernel) {
  std::vector<size_t> tensors;
  for (size_t index = 0; index < kernel.roles.size(); ++index) {
    const Role role = kernel.roles[index];
    if (role == Role::Tensor || role == Role::Optional) tensors.push_back(index);
  }
  auto autograd = kernel.backward.empty()
                      ? Operator::gate()
                      : torch::CppFunction::makeFromBoxedFunctor(
                            std::make_unique<FormulaRecorder>(kernel.backward, tensors));
  Operator(library, kernel.outputs, names, std::move(autograd))
      .on(c10::DispatchKey::CPU, kernel)
      .on(c10::DispatchKey::CUDA, kernel);
}

}  // namespace runtime
