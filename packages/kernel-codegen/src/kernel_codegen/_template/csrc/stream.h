// PyTorch's current CUDA stream, for code that is compiled without CUDA's headers.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

extern "C" __attribute__((visibility("default"))) int32_t
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace runtime {

// The result is a `cudaStream_t`.
inline void* current_stream(c10::Device device) {
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream) == 0,
              "cannot get the current stream of ", device);
  return stream;
}

}  // namespace runtime
