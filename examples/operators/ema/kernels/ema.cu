#include <cuda_runtime.h>

#include "scan.h"

namespace series {

template <class T>
__global__ void scan_kernel(Scan<T> scan, int64_t lanes) {
  const int64_t lane = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (lane < lanes) scan(lane);
}

template <class T>
const char* launch(const Scan<T>& scan, int64_t lanes, void* stream) {
  constexpr int threads = 256;
  const unsigned blocks = (lanes + threads - 1) / threads;
  scan_kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(scan, lanes);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template const char* launch(const Scan<float>&, int64_t, void*);
template const char* launch(const Scan<double>&, int64_t, void*);

}  // namespace series
