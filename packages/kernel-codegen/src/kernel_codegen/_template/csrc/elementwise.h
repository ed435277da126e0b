// The operator around a formula: type promotion, broadcasting, outputs and threads.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include "dispatch.h"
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
enum class Role { Tensor, Scalar, Number, Unused };

struct Elementwise {
  int outputs;
  std::vector<Role> roles;
  std::vector<Overload> overloads;

  void operator()(Call& call) const {
    at::ScalarType common = common_type(call);
    if (!find(call, common).cpu) common = c10::get_default_dtype_as_scalartype();
    const Overload& chosen = find(call, common);
    const bool gives_float = c10::isFloatingType(chosen.result);
    const bool keeps_type = gives_float && c10::isFloatingType(common);
    const at::ScalarType produced = keeps_type ? common : chosen.result;
    const at::ScalarType promised =
        gives_float && !keeps_type ? c10::get_default_dtype_as_scalartype() : produced;
    const at::Device device = common_device(call);
    const c10::OptionalDeviceGuard guard(device.is_cpu() ? std::nullopt : std::optional(device));

    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false).declare_static_dtype_and_device(produced, device);
    for (int output = 0; output < outputs; ++output) {
      const at::Tensor destination = call.destination(output);
      const bool is_direct = destination.defined() && destination.scalar_type() == produced &&
                             produced == promised && destination.device() == device;
      config.add_owned_output(is_direct ? destination : at::Tensor());
    }
    c10::SmallVector<Number, 4> numbers;
    for (size_t index = 0; index < roles.size(); ++index) {
      if (roles[index] == Role::Tensor) {
        config.add_owned_const_input(converted(call[index].toTensor(), common, device));
      } else if (roles[index] != Role::Unused) {
        const at::Scalar number = call[index].toScalar();
        numbers.push_back({number.toDouble(), number.isFloatingPoint() ? 0 : number.toLong()});
      }
    }
    at::TensorIterator iterator = config.build();
    if (iterator.numel() > 0) {
      (device.is_cpu() ? run_on_cpu : run_on_cuda)(chosen, iterator, numbers.data(), common);
    }
    for (int output = 0; output < outputs; ++output) {
      call.deliver(output, converted(iterator.output(output), promised, device));
    }
  }

 private:
  // Fewer elements than this are not worth a thread.
  static constexpr int64_t grain = 32768;

  at::ScalarType common_type(const Call& call) const {
    at::native::ResultTypeState state;
    for (size_t index = 0; index < roles.size(); ++index) {
      if (roles[index] == Role::Tensor) {
        state = at::native::update_result_type_state(call[index].toTensor(), state);
      } else if (roles[index] == Role::Scalar) {
        state = at::native::update_result_type_state(call[index].toScalar(), state);
      }
    }
    return at::native::result_type(state);
  }

  // As in PyTorch, a CPU tensor of no dimensions may join those of any device.
  at::Device common_device(const Call& call) const {
    std::optional<at::Device> found;
    for (size_t index = 0; index < roles.size(); ++index) {
      if (roles[index] != Role::Tensor) continue;
      const at::Tensor& tensor = call[index].toTensor();
      if (tensor.is_cpu() && tensor.dim() == 0) continue;
      TORCH_CHECK(!found || *found == tensor.device(), call.name(),
                  ": expected all tensors on one device, but found ", *found, " and ",
                  tensor.device());
      found = tensor.device();
    }
    return found.value_or(at::kCPU);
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

  static void run_on_cpu(const Overload& chosen, at::TensorIterator& iterator,
                         const Number* numbers, at::ScalarType type) {
    const auto loop = [&](char** data, const int64_t* strides, int64_t length, int64_t count) {
      chosen.cpu({data, strides, length, count}, numbers, storage_of(type));
    };
    iterator.for_each(at::TensorIteratorBase::loop2d_t(loop), grain);
  }

  static void run_on_cuda(const Overload& chosen, at::TensorIterator& iterator,
                          const Number* numbers, at::ScalarType type) {
    TORCH_CHECK(chosen.cuda, "this library was built without CUDA; put nvcc on PATH and rebuild");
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
      const char* failure = chosen.cuda(grid, numbers, storage_of(type));
      TORCH_CHECK(!failure, "CUDA error: ", failure);
    }
#endif
  }
};

inline void add_formula(torch::Library& library, const Operator::Names& names,
                        const Elementwise& kernel) {
  Operator(library, kernel.outputs, names)
      .on(c10::DispatchKey::CPU, kernel)
      .on(c10::DispatchKey::CUDA, kernel);
}

}  // namespace runtime
