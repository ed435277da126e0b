// How the operators call the loops of formulas, which are compiled without PyTorch's dispatcher.
#pragma once

#include <cstdint>

namespace runtime {

// A scalar argument, in both the forms that a formula might read it in.
struct Number {
  double real;
  int64_t integer;
};

// How floats lie in memory. Those of 16 bits are computed as float32.
enum class Storage { Native, Half, BFloat16 };

// Here and below, the operands are a formula's outputs and then its inputs. Strides are in bytes.
// `strides` holds every operand's stride along a row, and then every operand's from row to row.
struct Rows {
  char* const* data;
  const int64_t* strides;
  int64_t length, count;
};

// The axes run from the fastest to the slowest. Every offset fits in 31 bits.
struct Grid {
  static constexpr int max_rank = 16;
  char* const* data;
  const int64_t* const* strides;  // for each operand, one for each axis
  const int64_t* sizes;
  int rank;
  void* stream;
};

template <class Formula>
void cpu_loop(const Rows& rows, const Number* numbers, Storage storage);

// Returns null, or CUDA's description of a failure.
template <class Formula>
const char* cuda_loop(const Grid& grid, const Number* numbers, Storage storage);

}  // namespace runtime
