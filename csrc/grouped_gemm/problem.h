// The vocabulary of the kernel: boxes, tiles, and the product that they cut up.
//
// A box is 64 x 64 values: 64 lines of 128 bytes under the 128-byte swizzle. A tile is 128 x 256 of the result, and
// one step of its reduction takes two boxes of A, one for each consumer warpgroup, and four of B.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "operands.h"

namespace megablocks::gemm {

inline constexpr int kBox = 64;
inline constexpr int kBoxBytes = kBox * kBox * 2;
inline constexpr int kBoxesA = 2, kBoxesB = 4;
inline constexpr int kTileM = kBoxesA * kBox, kTileN = kBoxesB * kBox;
inline constexpr int kWarpRows = 16;  // of a tile, in the accumulators of one consumer warp

enum class Form {
  kRowsKMajor,  // M is a group's rows. B is its weights, with the reduced dimension contiguous ...
  kRowsNMajor,  // ... or with the result's columns contiguous.
  kWeightGrad,  // The reduction runs over a group's rows, so A is M-major and B is N-major.
};

// Where the boxes of B lie along N. Paired, they alternate between two parts (gate and up) at the same columns,
// so that each half of a tile has both for 64 features.
struct Columns {
  int extent;  // of one part
  bool paired;

  __host__ __device__ int blocks() const { return (extent - 1) / (kTileN >> paired) + 1; }
  __host__ __device__ int part(int box) const { return box & paired; }
  __host__ __device__ int first(int block, int box) const { return ((block * kBoxesB + box) >> paired) * kBox; }
  __host__ __device__ int boxes(int block) const {
    const int left = ((extent - first(block, 0) - 1) / kBox + 1) << paired;
    return left < kBoxesB ? left : kBoxesB;
  }
};

struct Shape {
  const int* offsets;
  int experts;
  int m;  // kWeightGrad: the columns of A
  Columns n;
  int part_steps;  // row forms: the steps through one part of the weights ...
  int base_steps;  // ... through all that are joined along K ...
  int steps;       // ... and with the extra ones
  int rounds;      // see `Schedule`
};

struct alignas(16) Tile {
  int expert;   // negative when the work is over
  int m, rows;  // its first row and how many are real: 128 at most, and none in a filler
  int block;    // along N
  int boxes;    // of B that hold real columns
  int steps;
  int k, skip;  // kWeightGrad: the group's first row, and how many lines of the first step lie before it
  int shared;   // the cluster's other tile has the same B
  // kWeightGrad: see `Pieces`. One register has to do for the three.
  int cut;

  __device__ void set_cut(int piece, int pieces, int place) { cut = piece | pieces << 8 | place << 16; }
  __device__ int piece() const { return cut & 0xff; }
  __device__ int pieces() const { return cut >> 8 & 0xff; }
  __device__ int place() const { return cut >> 16; }  // there are about three for each SM
};

// A row-major matrix, measured in chunks of 16 bytes: that makes 32-bit arithmetic reach 64 GiB.
struct Matrix {
  uint4* data;
  uint32_t pitch;

  __device__ uint4* at(uint32_t row, uint32_t chunk) const { return data + (row * pitch + chunk); }
  __device__ uint2* half_at(uint32_t row, uint32_t half) const {
    return reinterpret_cast<uint2*>(at(row, half / 2)) + half % 2;
  }
};

inline Matrix matrix_of(const Rows& rows) {
  return {static_cast<uint4*>(rows.data), uint32_t(rows.pitch / (rows.scales ? 16 : 8))};
}

// Where TMA stores the result. The maps are [expert, row, column], or ragged (see plan.cu).
struct Destination {
  CUtensorMap parts[2];
  Columns n;
  bool ragged;
};

// A, where its rows are gathered.
struct Gather {
  Matrix source;
  const int* rows;  // null: A comes by TMA
  int chunks;       // in a row
};

// kWeightGrad: where each group's sum over the rows of A or of B goes.
struct Sums {
  uint4* out;                // dense [experts, the operand's columns], or null
  const float* row_weights;  // null: all are 1
  bool of_a;
  int strip_chunks, team;  // a warp adds up 1, 2, 4 or 8 chunks of a box, each with a team of 32 / that many lanes
};

// kWeightGrad: a group that would keep its SMs for longer than the whole product should take is cut into pieces. Each
// leaves its float32 sums in a place of its own, and whichever ends last adds them up in their order.
struct Pieces {
  static constexpr int kMost = 32;

  float4* sums;        // [places, a tile]; null if no group is cut. A tile's pieces lie `tiles` places apart
  unsigned* arrivals;  // [places, warpgroups], zeros at first
  int tiles;           // of one group, rounded up to whole clusters
  int longest, least;  // the rows of a group that stays whole, and of a piece

  __device__ int in_group(int rows) const { return sums && rows > longest ? min(rows / least, kMost) : 1; }
};

// Where both operands are FP8: what the sums are multiplied by after each step. See fp8/factors.h.
struct Factors {
  static constexpr int kRowsInStage = kTileM + 4;  // a copy starts at a multiple of 16 bytes

  float* of_rows;   // [steps, pitch]
  float* of_boxes;  // [experts, blocks along N, steps, kBoxesB]
  int64_t pitch;
};

struct Problem {
  CUtensorMap a, b[2];
  CUtensorMap extra_a, extra_b[2];
  bool extra_n_major;  // whatever the form
  bool extra_shallow;  // a rank of 16 at most, which is one instruction
  Factors factors;
  Gather gather;
  Shape shape;
  int part_columns;   // row forms: where A continues for the second part of the weights
  unsigned* tickets;  // see common/tickets.h
  Sums sums;
  Pieces pieces;

  // Row forms: the first column of A that a step reads.
  __device__ int column_of(int step) const {
    return step < shape.part_steps ? step * kBox : part_columns + (step - shape.part_steps) * kBox;
  }
};

}  // namespace megablocks::gemm
