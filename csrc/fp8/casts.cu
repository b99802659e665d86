#include "fp8/casts.h"

#include "common/launch.cuh"
#include "fp8/blocks.cuh"

namespace megablocks::fp8 {
namespace {

constexpr int kThreads = 256, kRowsInFlight = 4;

// 16 lanes take a block of each of four rows.
__global__ void __launch_bounds__(kThreads)
    cast_row_blocks(gemm::Matrix from, RowWriter to, uint32_t rows, uint32_t chunks) {
  const uint32_t team = blockIdx.x * (kThreads / 16) + threadIdx.x / 16;
  const uint32_t first = team / to.blocks * kRowsInFlight, chunk = team % to.blocks * 16 + threadIdx.x % 16;
  wait_for_previous_kernel();
  allow_next_kernel();
  uint4 vectors[kRowsInFlight];
#pragma unroll
  for (int i = 0; i < kRowsInFlight; ++i) vectors[i] = *from.at(min(first + i, rows - 1), min(chunk, chunks - 1));
#pragma unroll
  for (int i = 0; i < kRowsInFlight; ++i) to.store(first + i < rows && chunk < chunks, first + i, chunk, vectors[i]);
}

// Weights as they lie: each expert's are `lines` runs of `length` values.
struct Stored {
  const void* values;
  int64_t expert_stride, pitch;
  int lines, length;
  uint8_t *alike, *transposed;  // dense codes in the same order, and in the other
  float* scales;
  bool column_major;  // so the scales lie in the other order too
};

// Codes [8][8] become their transpose.
__device__ void transpose(uint2 (&codes)[8]) {
  uint32_t words[2][8];  // [quad of lines][column]
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int quad = i / 2, side = i % 2;
    const auto word = [&](int line) { return side ? codes[4 * quad + line].y : codes[4 * quad + line].x; };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t zip = pair ? 0x7362 : 0x5140;
      const uint32_t upper = __byte_perm(word(0), word(1), zip), lower = __byte_perm(word(2), word(3), zip);
      words[quad][4 * side + 2 * pair] = __byte_perm(upper, lower, 0x5410);
      words[quad][4 * side + 2 * pair + 1] = __byte_perm(upper, lower, 0x7632);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) codes[i] = {words[0][i], words[1][i]};
}

// A block of threads takes a block of 128 x 128, and a thread 8 x 8 of it.
template <bool kIsFp8>
__global__ void __launch_bounds__(kThreads) cast_weight_blocks(const Stored w) {
  __shared__ uint32_t largest_in_warp[kThreads / kWarpSize];
  __shared__ uint2 turned[16][16][9];  // padded against bank conflicts
  const uint32_t across = blocks_in(w.length), down = blocks_in(w.lines), x = threadIdx.x % 16, y = threadIdx.x / 16;
  const uint32_t block_x = blockIdx.x % across, block_y = blockIdx.x / across;
  const int64_t expert = blockIdx.y;
  const int line = kBlock * block_y + 8 * y, column = kBlock * block_x + 8 * x;
  const bool real = line < w.lines && column < w.length;
  const int64_t first = expert * w.expert_stride + line * w.pitch + column;
  wait_for_previous_kernel();
  allow_next_kernel();

  uint2 codes[8] = {};
  if constexpr (kIsFp8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (real) codes[i] = __ldcs(static_cast<const uint2*>(w.values) + (first + i * w.pitch) / 8);
    }
  } else {
    uint4 vectors[8] = {};
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (real) vectors[i] = __ldcs(static_cast<const uint4*>(w.values) + (first + i * w.pitch) / 8);
    }
#pragma unroll
    for (const uint4& vector : vectors) largest = max(largest, largest_of(vector));
    largest_in_warp[threadIdx.x / kWarpSize] = __reduce_max_sync(kFullWarp, largest);
    __syncthreads();
    const Scale scale(__reduce_max_sync(kFullWarp, largest_in_warp[threadIdx.x % (kThreads / kWarpSize)]));
    const uint32_t block = w.column_major ? block_x * down + block_y : blockIdx.x;
    if (threadIdx.x == 0) w.scales[expert * gridDim.x + block] = scale.value;
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = scale.codes(vectors[i]);
  }

  if (w.alike && real) {
    uint8_t* const out = w.alike + (expert * w.lines + line) * w.length + column;
#pragma unroll
    for (int i = 0; i < 8; ++i) *reinterpret_cast<uint2*>(out + int64_t{i} * w.length) = codes[i];
  }
  if (!w.transposed) return;
  transpose(codes);
#pragma unroll
  for (int i = 0; i < 8; ++i) turned[x][y ^ x][i] = codes[i];
  __syncthreads();
  const int new_line = kBlock * block_x + 8 * y, new_column = kBlock * block_y + 8 * x;
  if (new_line >= w.length || new_column >= w.lines) return;
  uint8_t* const out = w.transposed + (expert * w.length + new_line) * w.lines + new_column;
#pragma unroll
  for (int i = 0; i < 8; ++i) *reinterpret_cast<uint2*>(out + int64_t{i} * w.lines) = turned[y][x ^ y][i];
}

}  // namespace

void cast_rows(const Rows& from, const Rows& to, cudaStream_t stream) {
  const unsigned blocks = ceil_div(ceil_div(from.rows, kRowsInFlight) * blocks_in(from.columns), kThreads / 16);
  launch(cast_row_blocks, {blocks, kThreads, 0, stream, Start::kEarly}, gemm::matrix_of(from), RowWriter(to), from.rows,
         from.columns / 8);
}

void cast_weights(const Weights& weights, int part, int experts, const Casts& to, cudaStream_t stream) {
  const Weights::Part& from = weights.parts[part];
  Stored w{from.values, from.expert_stride, from.pitch, weights.outputs,     weights.inputs,
           to.codes,    to.flipped,         to.scales,  weights.column_major};
  if (w.column_major) std::swap(w.lines, w.length), std::swap(w.alike, w.transposed);
  const dim3 grid(blocks_in(w.lines) * blocks_in(w.length), experts);
  launch(weights.format == Format::kFp8 ? cast_weight_blocks<true> : cast_weight_blocks<false>,
         {grid, kThreads, 0, stream, Start::kEarly}, w);
}

}  // namespace megablocks::fp8
