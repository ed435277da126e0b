// Formulas on CUDA. This needs the toolkit's headers only, and none of PyTorch's.
#pragma once

#include <cuda_runtime.h>

#include "narrow_floats.cuh"
#include "scalars.h"

namespace runtime {

constexpr int threads_per_block = 256;

// A kernel's arguments, passed by value.
template <class Formula>
struct Operands {
  static constexpr int count = Formula::outputs + Formula::inputs;
  static constexpr int per_thread = Formula::vectorised ? 4 : 1;
  char* data[count];
  int32_t strides[Grid::max_rank][count];
  uint32_t sizes[Grid::max_rank];
  Number numbers[Formula::numbers + 1];
  uint32_t elements;
  int rank;
};

template <class T>
ELEMENTWISE T load(const char* address, Storage storage) {
  if constexpr (std::is_same_v<T, float>) {
    if (storage != Storage::Native) {
      return widened(*reinterpret_cast<const uint16_t*>(address), storage);
    }
  }
  return *reinterpret_cast<const T*>(address);
}

template <class T>
ELEMENTWISE void store(char* address, T value, Storage storage) {
  if constexpr (std::is_same_v<T, float>) {
    if (storage != Storage::Native) {
      *reinterpret_cast<uint16_t*>(address) = narrowed(value, storage);
      return;
    }
  }
  *reinterpret_cast<T*>(address) = value;
}

// Each operand's offset for one element. The slowest axis takes what is left of the index, so
// operands that are all contiguous, which have one axis, need no division.
template <class Formula>
ELEMENTWISE void locate(const Operands<Formula>& operands, uint32_t index, int32_t* offsets) {
  for (int axis = 0; axis < operands.rank; ++axis) {
    const uint32_t rest = axis + 1 < operands.rank ? index / operands.sizes[axis] : 0;
    const int32_t position = index - rest * operands.sizes[axis];
#pragma unroll
    for (int k = 0; k < Operands<Formula>::count; ++k) {
      offsets[k] += position * operands.strides[axis][k];
    }
    index = rest;
  }
}

// A thread issues all its loads before it computes, so that their latencies overlap.
template <class Formula>
__global__ void formula_kernel(const Operands<Formula> operands, const Storage storage) {
  using Input = typename Formula::Input;
  constexpr int elements_per_thread = Operands<Formula>::per_thread;
  const uint32_t first = blockIdx.x * (threads_per_block * elements_per_thread) + threadIdx.x;
  int32_t offsets[elements_per_thread][Operands<Formula>::count] = {};
  Input inputs[elements_per_thread][Formula::inputs];
#pragma unroll
  for (int n = 0; n < elements_per_thread; ++n) {
    if (first + n * threads_per_block >= operands.elements) break;
    locate(operands, first + n * threads_per_block, offsets[n]);
#pragma unroll
    for (int k = 0; k < Formula::inputs; ++k) {
      const int operand = Formula::outputs + k;
      inputs[n][k] = load<Input>(operands.data[operand] + offsets[n][operand], storage);
    }
  }
#pragma unroll
  for (int n = 0; n < elements_per_thread; ++n) {
    if (first + n * threads_per_block >= operands.elements) break;
    PlatformMath math;
    typename Formula::Output outputs[Formula::outputs] = {};
    Formula::compute(math, inputs[n], operands.numbers, outputs);
#pragma unroll
    for (int k = 0; k < Formula::outputs; ++k) {
      store(operands.data[k] + offsets[n][k], outputs[k], storage);
    }
  }
}

template <class Formula>
const char* cuda_loop(const Grid& grid, const Number* numbers, Storage storage) {
  Operands<Formula> operands{};
  operands.rank = grid.rank;
  operands.elements = 1;
  for (int k = 0; k < Formula::numbers; ++k) operands.numbers[k] = numbers[k];
  for (int k = 0; k < operands.count; ++k) operands.data[k] = grid.data[k];
  for (int axis = 0; axis < grid.rank; ++axis) {
    operands.elements *= operands.sizes[axis] = grid.sizes[axis];
    for (int k = 0; k < operands.count; ++k) operands.strides[axis][k] = grid.strides[k][axis];
  }
  const uint32_t per_block = threads_per_block * Operands<Formula>::per_thread;
  const dim3 blocks((operands.elements + per_block - 1) / per_block);
  void* arguments[] = {&operands, &storage};
  const cudaError_t status =
      cudaLaunchKernel(formula_kernel<Formula>, blocks, dim3(threads_per_block), arguments,
                       /*sharedMem=*/0, static_cast<cudaStream_t>(grid.stream));
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace runtime
