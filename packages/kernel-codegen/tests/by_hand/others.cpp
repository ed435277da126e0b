#include "operators.h"

namespace series {

TORCH_PRECOMPUTE_META_FUNC(describe)(
    const at::Tensor& self, at::OptionalTensorRef, const at::ITensorListRef& others,
    at::IOptTensorListRef, at::OptionalScalarRef, at::IntArrayRef, at::OptionalIntArrayRef,
    std::optional<at::ArrayRef<double>>, std::array<bool, 2>, int64_t, c10::string_view text,
    std::optional<at::ScalarType> dtype) {
  set_output_contiguous(0, {10}, self.options().dtype(at::kDouble));
  set_output_contiguous(1, {int64_t(text.size())}, self.options().dtype(dtype));
  return TORCH_PRECOMPUTE_STRUCT(describe)()
      .set_shape(at::DimVector(self.sizes()))
      .set_kept(self)
      .set_count(others.size());
}

TORCH_IMPL_FUNC(describe_out_cpu)(
    const at::Tensor&, at::OptionalTensorRef weight, int64_t count, at::IOptTensorListRef holes,
    at::OptionalScalarRef scalar, at::IntArrayRef pair, at::OptionalIntArrayRef integers,
    std::optional<at::ArrayRef<double>> scales, std::array<bool, 2> flags, int64_t size,
    c10::string_view text, std::optional<at::ScalarType>, const at::Tensor& kept,
    at::DimVector shape, const at::Tensor& numbers, const at::Tensor& characters) {
  const double seen[] = {double(weight.has_value()),
                         double(count),
                         double(holes.size()),
                         scalar.has_value() ? scalar.get().toDouble() : -1,
                         double(pair[1]),
                         double(integers.has_value() ? integers.value()[0] : -1),
                         scales ? (*scales)[0] : -1,
                         double(flags[0] + 2 * flags[1]),
                         double(size),
                         double(kept.numel() + shape[0])};
  std::copy(std::begin(seen), std::end(seen), numbers.data_ptr<double>());
  std::copy(text.begin(), text.end(), characters.data_ptr<int64_t>());
}

TORCH_META_FUNC2(new, Tensor)(const at::Tensor& self, const at::Tensor& other) {
  build_borrowing_binary_op(maybe_get_output(), self, other);
}

TORCH_IMPL_FUNC(new_product)(const at::Tensor&, const at::Tensor&, const at::Tensor& out) {
  out.copy_(input(0).mul(input(1)));
}

TORCH_META_FUNC2(new, Scalar)(const at::Tensor& self, const at::Scalar&) {
  set_output_raw_strided(0, self.sizes(), {}, self.options());
}

// It overwrites its output before it reads its input.
TORCH_IMPL_FUNC(new_Scalar_out_cpu)(const at::Tensor& self, const at::Scalar& other,
                                    const at::Tensor& out) {
  out.fill_(other).mul_(self);
}

}  // namespace series
