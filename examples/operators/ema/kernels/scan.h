// The recurrence, shared by the CPU and CUDA. It needs none of PyTorch, so nvcc is quick.
#pragma once

#include <cstdint>

namespace series {

// The arrays are contiguous, of shape [outer, length, inner]. They may be the same array.
template <class T>
struct Scan {
  const T* input;
  T* output;
  T decay;
  int64_t length, inner;
  bool reverse;

  // A lane is one of the `outer * inner` series.
#ifdef __CUDACC__
  __device__
#endif
  void operator()(int64_t lane) const {
    const int64_t first = lane / inner * length * inner + lane % inner;
    T average = 0;
    for (int64_t step = 0; step < length; ++step) {
      const int64_t at = first + (reverse ? length - 1 - step : step) * inner;
      output[at] = average = decay * average + (1 - decay) * input[at];
    }
  }
};

// Returns null, or CUDA's description of a failure.
template <class T>
const char* launch(const Scan<T>& scan, int64_t lanes, void* stream);

}  // namespace series
