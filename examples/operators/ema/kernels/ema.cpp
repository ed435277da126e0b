#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <c10/core/WrapDimMinimal.h>
#include <c10/util/accumulate.h>

#include "operators.h"
#include "scan.h"
#include "stream.h"

namespace series {

// Runs first on every device. It sees `self` as [outer, length, inner], so `impl` needs no `dim`.
TORCH_PRECOMPUTE_META_FUNC(ema)(const at::Tensor& self, double decay, int64_t dim, bool) {
  TORCH_CHECK(self.dim() > 0, "ema: expected at least one dimension");
  TORCH_CHECK(0 <= decay && decay <= 1, "ema: decay must be from 0 to 1, not ", decay);
  dim = c10::maybe_wrap_dim(dim, self.dim());
  const at::IntArrayRef sizes = self.sizes();
  set_output_contiguous(0, sizes, self.options());
  return TORCH_PRECOMPUTE_STRUCT(ema)()
      .set_outer(c10::multiply_integers(sizes.slice(0, dim)))
      .set_length(sizes[dim])
      .set_inner(c10::multiply_integers(sizes.slice(dim + 1)));
}

TORCH_IMPL_FUNC(ema_out_cpu)(const at::Tensor& self, double decay, int64_t outer, int64_t length,
                             int64_t inner, bool reverse, const at::Tensor& out) {
  if (out.numel() == 0) return;
  const at::Tensor input = self.contiguous();
  AT_DISPATCH_FLOATING_TYPES(out.scalar_type(), "ema", [&] {
    const Scan<scalar_t> scan{input.const_data_ptr<scalar_t>(), out.data_ptr<scalar_t>(),
                              scalar_t(decay), length, inner, reverse};
    at::parallel_for(0, outer * inner, 32768 / length, [&](int64_t begin, int64_t end) {
      for (int64_t lane = begin; lane < end; ++lane) scan(lane);
    });
  });
}

#ifdef WITH_CUDA
TORCH_IMPL_FUNC(ema_out_cuda)(const at::Tensor& self, double decay, int64_t outer, int64_t length,
                              int64_t inner, bool reverse, const at::Tensor& out) {
  if (out.numel() == 0) return;
  const at::Tensor input = self.contiguous();
  AT_DISPATCH_FLOATING_TYPES(out.scalar_type(), "ema", [&] {
    const Scan<scalar_t> scan{input.const_data_ptr<scalar_t>(), out.data_ptr<scalar_t>(),
                              scalar_t(decay), length, inner, reverse};
    const char* failure = launch(scan, outer * inner, runtime::current_stream(out.device()));
    TORCH_CHECK(!failure, "CUDA error: ", failure);
  });
}
#endif

}  // namespace series
