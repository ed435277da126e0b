// Enough of CUDA to run `cuda_loops.cuh` on the host, one thread after another. This checks the
// indexing of the kernel, and says nothing of a real launch or of libdevice.
#pragma once

#define __global__

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
inline dim3 blockIdx, threadIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

template <class First, class Second>
cudaError_t cudaLaunchKernel(void (*kernel)(First, Second), dim3 blocks, dim3 threads,
                             void** arguments, int, cudaStream_t) {
  for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads.x; ++threadIdx.x) {
      kernel(*static_cast<First*>(arguments[0]), *static_cast<Second*>(arguments[1]));
    }
  }
  return cudaSuccess;
}

// The float16 conversions are PTX, which the host cannot run.
#include "scalars.h"
#define asm(...) __builtin_trap()
