// float16 and bfloat16 on CUDA, as their bits. Both round to the nearest, and ties to even.
#pragma once

#include "scalars.h"

namespace runtime {

ELEMENTWISE float widened(uint16_t bits, Storage storage) {
  if (storage == Storage::BFloat16) return bit_cast<float>(uint32_t(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

ELEMENTWISE uint16_t narrowed(float value, Storage storage) {
  if (storage == Storage::BFloat16) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

}  // namespace runtime
