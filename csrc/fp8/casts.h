// Rows and weights into FP8.
#pragma once

#include "fp8/fp8.h"

namespace megablocks::fp8 {

constexpr int64_t blocks_in(int64_t extent) { return (extent + kBlock - 1) / kBlock; }

// Dense FP8 rows, followed by their scales. `columns` is a multiple of 16.
constexpr int64_t rows_bytes(int64_t rows, int64_t columns) { return rows * (columns + 4 * blocks_in(columns)); }

inline Rows rows_in(void* memory, int64_t rows, int64_t columns) {
  return {memory,  rows,    columns,
          columns, nullptr, reinterpret_cast<float*>(static_cast<char*>(memory) + rows * columns)};
}

void cast_rows(const Rows& from, const Rows& to, cudaStream_t stream);

// The casts of one part of dense weights, laid out as in backend/casts.py. Both widths are multiples of 16.
struct Casts {
  uint8_t* codes;    // [E, outputs, inputs]
  uint8_t* flipped;  // [E, inputs, outputs]
  float* scales;     // [E, blocks of outputs, blocks of inputs]

  static int64_t bytes(int64_t experts, int64_t outputs, int64_t inputs) {
    return 2 * experts * outputs * inputs + (4 * experts * blocks_in(outputs) * blocks_in(inputs) + 15) / 16 * 16;
  }

  static Casts in(void* memory, int64_t experts, int64_t outputs, int64_t inputs) {
    uint8_t* const codes = static_cast<uint8_t*>(memory);
    const int64_t size = experts * outputs * inputs;
    return {codes, codes + size, reinterpret_cast<float*>(codes + 2 * size)};
  }
};

// One part of weights that are not flipped. A layout that is null is left out. Weights that are FP8 already only have
// their codes transposed.
void cast_weights(const Weights& weights, int part, int experts, const Casts& to, cudaStream_t stream);

}  // namespace megablocks::fp8
