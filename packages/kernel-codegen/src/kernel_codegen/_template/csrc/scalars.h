// The operations that formulas are printed with, on the CPU and on CUDA. None has undefined
// behaviour: integers wrap, and any shift, division or conversion has a value.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "loops.h"

#ifdef __CUDACC__
#include <cassert>
#define ELEMENTWISE __device__ __forceinline__
#else
#define ELEMENTWISE inline __attribute__((always_inline))
#endif

namespace runtime {

template <class T>
constexpr int width = 8 * sizeof(T);

// Unsigned, and too wide for C++ to promote it to a signed int.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T> ELEMENTWISE T wrap_add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> ELEMENTWISE T wrap_sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> ELEMENTWISE T wrap_mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> ELEMENTWISE T wrap_neg(T a) { return wrap_sub(T(0), a); }
template <class T> ELEMENTWISE T wrap_abs(T a) { return a > T(0) ? a : wrap_neg(a); }

template <class T>
ELEMENTWISE T quotient(T a, T b) {
  if (std::is_signed_v<T> && b == T(-1)) return wrap_neg(a);
  return b == 0 ? T(0) : T(a / b);
}

template <class T>
ELEMENTWISE T residue(T a, T b) {
  return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T>
ELEMENTWISE T shift_left(T a, T count) {
  return Wrapping<T>(count) < width<T> ? T(Wrapping<T>(a) << count) : T(0);
}

template <class T>
ELEMENTWISE T shift_right(T a, T count) {
  return Wrapping<T>(count) < width<T> ? T(a >> count) : T(a >> (width<T> - 1) >> 1);
}

template <class T>
ELEMENTWISE T count_ones(T a) {
  T count = 0;
  for (auto rest = std::make_unsigned_t<T>(a); rest; rest &= rest - 1) ++count;
  return count;
}

template <class T>
ELEMENTWISE T leading_zeros(T a) {
  T count = width<T>;
  for (auto rest = std::make_unsigned_t<T>(a); rest; rest >>= 1) --count;
  return count;
}

// NaN if either operand is, and the second if they are equal.
template <class T> ELEMENTWISE T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> ELEMENTWISE T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }

// Every operand is computed first, so that the compiler sees no branch.
ELEMENTWISE bool both(bool a, bool b) { return a & b; }
ELEMENTWISE bool either(bool a, bool b) { return a | b; }
template <class T> ELEMENTWISE T where(bool condition, T a, T b) { return condition ? a : b; }

template <class To, class From>
ELEMENTWISE To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// Truncates as x86 does: NaN, and a value out of range, give the lowest int32 or int64.
template <class To, class From>
ELEMENTWISE To to_integer(From value) {
  if (std::is_same_v<To, uint64_t> && value >= From(0x1p63) && value < From(0x1p64)) {
    return To(uint64_t(value));
  }
  using Via = std::conditional_t<sizeof(To) == 8 || std::is_same_v<To, uint32_t>, int64_t, int32_t>;
  const From limit = From(uint64_t(1) << (width<Via> - 1));
  return To(Via(std::fabs(value) < limit ? value : -limit));
}

// The platform's math functions: libm on the CPU, and libdevice on CUDA.
struct PlatformMath {
#define FROM_PLATFORM(name) \
  template <class... T> ELEMENTWISE auto name(T... x) { return std::name(x...); }
  FROM_PLATFORM(exp) FROM_PLATFORM(exp2) FROM_PLATFORM(expm1) FROM_PLATFORM(pow)
  FROM_PLATFORM(log) FROM_PLATFORM(log2) FROM_PLATFORM(log10) FROM_PLATFORM(log1p)
  FROM_PLATFORM(sin) FROM_PLATFORM(cos) FROM_PLATFORM(tan)
  FROM_PLATFORM(asin) FROM_PLATFORM(acos) FROM_PLATFORM(atan) FROM_PLATFORM(atan2)
  FROM_PLATFORM(sinh) FROM_PLATFORM(cosh) FROM_PLATFORM(tanh)
  FROM_PLATFORM(asinh) FROM_PLATFORM(acosh) FROM_PLATFORM(atanh)
  FROM_PLATFORM(erf) FROM_PLATFORM(erfc) FROM_PLATFORM(lgamma) FROM_PLATFORM(tgamma)
  FROM_PLATFORM(cbrt) FROM_PLATFORM(hypot) FROM_PLATFORM(fmod) FROM_PLATFORM(remainder)
#undef FROM_PLATFORM

  ELEMENTWISE void fail([[maybe_unused]] const char* reason) {
#ifdef __CUDACC__
    assert(!"a formula was given an element that it has no value for");
#else
    throw std::runtime_error(reason);
#endif
  }
};

// The base of the inline functions that SIMD loops use. They leave the rare hard argument, and
// any failure, to `PlatformMath`: the loop computes that element again.
struct BranchFreeMath : PlatformMath {
  int32_t again = 0;

  ELEMENTWISE void expect(bool condition) { again |= !condition; }
  ELEMENTWISE void fail(const char*) { again = 1; }
};

}  // namespace runtime
