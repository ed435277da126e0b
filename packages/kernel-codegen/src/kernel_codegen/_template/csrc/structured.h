// The operator around a structured kernel: it gives `meta` somewhere to put the outputs.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "dispatch.h"

namespace runtime {

// `Setter` is there because older versions of PyTorch also pass the names of the dimensions.
template <class Base, int count, class Setter = decltype(&at::impl::MetaBase::set_output_strided)>
class WithOutputs;

template <class Base, int count, class... Names>
class WithOutputs<Base, count,
                  void (at::impl::MetaBase::*)(int64_t, at::IntArrayRef, at::IntArrayRef,
                                               at::TensorOptions, Names...)>
    final : public Base {
  // An iterator checks overlap and converts types by itself.
  static constexpr bool is_iterator = std::is_base_of_v<at::TensorIteratorBase, Base>;

 public:
  explicit WithOutputs(Call& call) : call_(call), guard_(call.device()) {
    for (int index = 0; index < count; ++index) {
      outputs_[index] = call.destination(index);
      if (!is_iterator && outputs_[index].defined()) {
        at::assert_no_internal_overlap(outputs_[index]);
      }
    }
  }

  const at::Tensor& maybe_get_output(int64_t index) override {
    TORCH_CHECK(0 <= index && index < count, call_.name(), " has no output ", index);
    return outputs_[index];
  }

  void set_output_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                          at::TensorOptions options, Names... names) override {
    prepare(index, sizes, strides, options, /*needs_strides=*/true);
    if constexpr (is_iterator) Base::set_output_raw_strided(index, sizes, strides, options, names...);
  }

  void set_output_raw_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                              at::TensorOptions options, Names... names) override {
    prepare(index, sizes, strides, options, /*needs_strides=*/false);
    if constexpr (is_iterator) Base::set_output_raw_strided(index, sizes, strides, options, names...);
  }

  // The tensor that `impl` is to fill.
  const at::Tensor& filled(int index) const {
    TORCH_CHECK(is_set_[index], call_.name(), ": meta did not set output ", index);
    return outputs_[index];
  }

  void deliver() {
    for (int index = 0; index < count; ++index) call_.deliver(index, filled(index));
  }

 private:
  void prepare(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
               at::TensorOptions options, bool needs_strides) {
    const at::Tensor& given = maybe_get_output(index);
    is_set_[index] = true;
    if (given.defined()) {
      TORCH_CHECK(given.dtype() == options.dtype(), call_.name(), ": the result has dtype ",
                  options.dtype(), ", but the tensor to hold it has ", given.dtype());
      if (is_iterator || !overlaps_an_input(given)) {
        const bool is_resized = given.sizes() != sizes;
        call_.fit(given, sizes, options.device());
        if (is_resized && !strides.empty()) given.as_strided_(sizes, strides);
        if (!needs_strides || strides.empty() || given.strides() == strides) return;
      }
    }
    outputs_[index] =
        strides.empty() ? at::empty(sizes, options) : at::empty_strided(sizes, strides, options);
  }

  // Then `impl` fills a fresh tensor, so that it never reads what it has written. In place, it is
  // given `self` as its output, as in ATen.
  bool overlaps_an_input(const at::Tensor& output) const {
    const auto others = call_.inputs().slice(call_.variant() == Variant::InPlace);
    return any_tensor(others, [&](const at::Tensor& input) { return input.is_alias_of(output); });
  }

  Call& call_;
  c10::OptionalDeviceGuard guard_;
  at::Tensor outputs_[count];
  bool is_set_[count] = {};
};

inline at::OptionalTensorRef borrowed(const std::optional<at::Tensor>& tensor) {
  return tensor && tensor->defined() ? at::OptionalTensorRef(*tensor) : at::OptionalTensorRef();
}

inline at::OptionalScalarRef borrowed(const std::optional<at::Scalar>& scalar) {
  return scalar ? at::OptionalScalarRef(*scalar) : at::OptionalScalarRef();
}

inline at::OptionalIntArrayRef borrowed(const std::optional<std::vector<int64_t>>& list) {
  return list ? at::OptionalIntArrayRef(at::IntArrayRef(*list)) : at::OptionalIntArrayRef();
}

}  // namespace runtime
