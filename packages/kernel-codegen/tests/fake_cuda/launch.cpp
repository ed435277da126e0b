#include "cuda_loops.cuh"
#include "formulas.h"

extern "C" void launch(char** data, const int64_t** strides, const int64_t* sizes, int rank,
                       double beta, int storage) {
  const runtime::Number number{beta, 0};
  runtime::cuda_loop<formulas::swiglu_backward_float32>({data, strides, sizes, rank, nullptr},
                                                        &number, runtime::Storage(storage));
}
