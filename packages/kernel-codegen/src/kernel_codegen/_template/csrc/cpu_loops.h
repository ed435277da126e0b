// Formulas on the CPU. A formula has one loop, over dense tiles that fit the first-level cache.
// An operand that is strided, broadcast or of 16-bit floats passes through a buffer.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>

#include "vector_math.h"

#ifdef __x86_64__
#include <immintrin.h>
#define SIMD __attribute__((target("avx2,fma,f16c"), flatten))
#else
#define SIMD __attribute__((flatten))
#endif

namespace runtime {

constexpr int tile_size = 512;

inline bool has_simd() {
#ifdef __x86_64__
  static const bool found = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return found;
#else
  return true;
#endif
}

// One operand's part of a tile.
struct Tile {
  char* data;
  int64_t step, row_step;
  int length, rows;

  bool is_dense(int size) const { return step == size && (rows == 1 || row_step == step * length); }
};

template <class To, class From>
SIMD void convert_simd(To* __restrict to, const From* __restrict from, int count) {
  for (int i = 0; i < count; ++i) to[i] = To(from[i]);
}

#ifdef __x86_64__
SIMD inline void convert_simd(float* to, const c10::Half* from, int count) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
  }
  for (; i < count; ++i) to[i] = _cvtsh_ss(from[i].x);
}

SIMD inline void convert_simd(c10::Half* to, const float* from, int count) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  for (; i < count; ++i) to[i].x = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
}
#endif

template <class T, class Stored>
void gather(T* buffer, const Tile& tile) {
  for (int row = 0; row < tile.rows; ++row, buffer += tile.length) {
    const auto* source = reinterpret_cast<const Stored*>(tile.data + row * tile.row_step);
    const int64_t step = tile.step / int64_t(sizeof(Stored));
    if (step == 0) {
      std::fill_n(buffer, tile.length, T(*source));
    } else if (step == 1 && tile.length >= 8 && has_simd()) {
      convert_simd(buffer, source, tile.length);
    } else {
      for (int i = 0; i < tile.length; ++i) buffer[i] = T(source[i * step]);
    }
  }
}

template <class T, class Stored>
void scatter(T* buffer, const Tile& tile) {
  for (int row = 0; row < tile.rows; ++row, buffer += tile.length) {
    auto* target = reinterpret_cast<Stored*>(tile.data + row * tile.row_step);
    const int64_t step = tile.step / int64_t(sizeof(Stored));
    if (step == 1 && tile.length >= 8 && has_simd()) {
      convert_simd(target, buffer, tile.length);
    } else {
      for (int i = 0; i < tile.length; ++i) target[i * step] = Stored(buffer[i]);
    }
  }
}

// Moves the elements of one type between tensors and buffers.
template <class T>
struct Transfer {
  void (*read)(T*, const Tile&) = gather<T, T>;
  void (*write)(T*, const Tile&) = scatter<T, T>;
  bool converts = false;

  explicit Transfer(Storage storage) {
    if constexpr (std::is_same_v<T, float>) {
      if (storage == Storage::Half) convert<c10::Half>();
      if (storage == Storage::BFloat16) convert<c10::BFloat16>();
    }
  }

  template <class Stored>
  void convert() {
    read = gather<T, Stored>, write = scatter<T, Stored>, converts = true;
  }

  bool is_direct(const Tile& tile) const { return !converts && tile.is_dense(sizeof(T)); }
};

// Compilers do not vectorise loads of `bool`, so it travels as a byte.
template <class T>
using Lane = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

// The dense arrays of one tile. No output overlaps an input.
template <class Formula>
struct Arrays {
  const Lane<typename Formula::Input>* in[Formula::inputs];
  Lane<typename Formula::Output>* out[Formula::outputs];
  Number numbers[Formula::numbers + 1];

  template <class Math>
  ELEMENTWISE void compute(Math& math, int i) const {
    typename Formula::Input inputs[Formula::inputs];
    typename Formula::Output outputs[Formula::outputs] = {};
#pragma GCC unroll 64
    for (int k = 0; k < Formula::inputs; ++k) inputs[k] = in[k][i];
    Formula::compute(math, inputs, numbers, outputs);
#pragma GCC unroll 64
    for (int k = 0; k < Formula::outputs; ++k) out[k][i] = outputs[k];
  }
};

// Returns whether any element is marked in `again`.
template <class Formula>
SIMD bool compute_simd(const Arrays<Formula>& shared, int count, int32_t* __restrict again) {
  const Arrays<Formula> arrays = shared;  // A copy, which no store in the loop can change.
  int32_t any = 0;
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int i = 0; i < count; ++i) {
    VectorMath math;
    arrays.compute(math, i);
    any |= again[i] = math.again;
  }
  return any;
}

template <class Formula>
void compute(const Arrays<Formula>& arrays, int count) {
  int32_t again[tile_size];
  bool all = true;
  if constexpr (Formula::vectorised) {
    all = !has_simd();
    if (!all && !compute_simd(arrays, count, again)) return;
  }
  PlatformMath math;
  for (int i = 0; i < count; ++i) {
    if (all || again[i]) arrays.compute(math, i);
  }
}

template <class Formula>
void cpu_loop(const Rows& rows, const Number* numbers, Storage storage) {
  using Input = Lane<typename Formula::Input>;
  using Output = Lane<typename Formula::Output>;
  constexpr int outputs = Formula::outputs, operands = outputs + Formula::inputs;
  const Transfer<Input> reader(storage);
  const Transfer<Output> writer(storage);
  alignas(64) Input in[Formula::inputs][tile_size];
  alignas(64) Output out[outputs][tile_size];
  Arrays<Formula> arrays;
  std::copy_n(numbers, Formula::numbers, arrays.numbers);

  // Short rows share a tile.
  const int64_t rows_per_tile = std::max<int64_t>(1, tile_size / std::max<int64_t>(1, rows.length));
  for (int64_t row = 0; row < rows.count; row += rows_per_tile) {
    for (int64_t column = 0; column < rows.length; column += tile_size) {
      const int length = std::min<int64_t>(tile_size, rows.length - column);
      const int height = std::min(rows_per_tile, rows.count - row);
      const auto tile_of = [&](int operand) {
        const int64_t step = rows.strides[operand], row_step = rows.strides[operands + operand];
        char* first = rows.data[operand] + row * row_step + column * step;
        return Tile{first, step, row_step, length, height};
      };
      for (int k = 0; k < Formula::inputs; ++k) {
        const Tile tile = tile_of(outputs + k);
        arrays.in[k] = reader.is_direct(tile) ? reinterpret_cast<Input*>(tile.data) : in[k];
        if (arrays.in[k] == in[k]) reader.read(in[k], tile);
      }
      for (int k = 0; k < outputs; ++k) {
        const Tile tile = tile_of(k);
        const bool is_in_place = std::count(rows.data + outputs, rows.data + operands, rows.data[k]);
        const bool is_direct = writer.is_direct(tile) && !is_in_place;
        arrays.out[k] = is_direct ? reinterpret_cast<Output*>(tile.data) : out[k];
      }
      compute(arrays, length * height);
      for (int k = 0; k < outputs; ++k) {
        if (arrays.out[k] == out[k]) writer.write(out[k], tile_of(k));
      }
    }
  }
}

}  // namespace runtime
