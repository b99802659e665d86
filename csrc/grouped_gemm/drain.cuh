// How a finished tile leaves: slowly, while the tensor cores work on the next one.
//
// At the end of a tile a consumer warp only rounds its 16 x 256 accumulators. Half of them go to its slab in shared
// memory and half stay in 32 registers. Then, between the steps of the next tile's reduction, the epilogue empties the
// slab a slice at a time. When it is used up, the second half moves in.
//
// The kernel takes any type with `SlabDrain`'s public members: adding_drain.cuh has one that does not round.
#pragma once

#include "grouped_gemm/pipeline.cuh"
#include "grouped_gemm/vectors.cuh"

namespace megablocks::gemm {

// Where a chunk of 16 bytes lies in a box.
__device__ inline uint32_t swizzled(unsigned line, unsigned chunk) { return 128 * line + 16 * (chunk ^ line % 8); }

// The part of the result that one warp drains, or with a transposed slab one warpgroup.
struct Patch {
  int expert, m, rows, block;
};

// A slab's halves are the left and the right of the patch.
struct ColumnHalves {
  // Which of a lane's 64 pairs of accumulators is the i-th of that half.
  __device__ static constexpr int pair(int half, int i) { return 32 * half + i; }
  __device__ static bool has_second(const Patch&, const Tile& tile) { return tile.boxes > 2; }
};

// A slab is two swizzled boxes. `fill` waits until TMA has read the last half, and `publish` lets it read this one:
// it is true in the one thread that is to start the stores.

// One warp's rows. A row is 16 chunks of 16 bytes, 8 in either box.
struct RowSlab : ColumnHalves {
  static constexpr int kRows = kWarpRows;
  uint32_t base;

  __device__ RowSlab(Shared shared, int warp) : base(shared.slab(warp)) {}
  __device__ uint32_t box(int i) const { return base + 128 * kRows * i; }
  __device__ uint32_t at(unsigned row, unsigned chunk) const { return box(chunk / 8) + swizzled(row, chunk % 8); }

  __device__ void fill(const uint32_t (&pairs)[32]) const {
    const unsigned lane = threadIdx.x % 32;
    const uint32_t first = at(lane % 16, lane / 16);
    ptx::wait_for_tma_stores();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      ptx::store_matrices<false>((first ^ 32 * (i % 4)) + 128 * kRows * (i / 4), pairs + 4 * i);
    }
    __syncwarp();
  }

  __device__ bool publish() const {
    ptx::fence_async_proxy();
    __syncwarp();
    return ptx::elect_one();
  }
};

// The transpose, where a line is a column. The four warps of a warpgroup share it, to make whole lines.
struct ColumnSlab : ColumnHalves {
  static constexpr int kRows = kBox;
  uint32_t base;
  int warp;

  __device__ ColumnSlab(Shared shared, int warp) : base(shared.slab(warp & ~3)), warp(warp) {}
  __device__ uint32_t box(int i) const { return base + kBoxBytes * i; }

  __device__ void fill(const uint32_t (&pairs)[32]) const {
    const unsigned lane = threadIdx.x % 32;
    const uint32_t first = base + swizzled(lane % 8 + 8 * (lane / 16), 2 * (warp % 4) + lane / 8 % 2);
    ptx::wait_for_tma_stores();
    ptx::named_sync(1 + warp / 4, 128);
#pragma unroll
    for (int i = 0; i < 8; ++i) ptx::store_matrices<true>(first + 16 * 128 * i, pairs + 4 * i);
  }

  __device__ bool publish() const {
    ptx::fence_async_proxy();
    ptx::named_sync(1 + warp / 4, 128);
    return warp % 4 == 0 && ptx::elect_one();
  }
};

// An epilogue names its `Slab`, the `kSlices` that it takes to empty one, and whether it `kTakesBias`. `run` does one
// slice, and `open` may start loads for the first.
template <class T, class Epilogue>
class SlabDrain {
 public:
  using Params = typename Epilogue::Params;
  static constexpr bool kTakesBias = Epilogue::kTakesBias;

  __device__ SlabDrain(const Params& params, Shared shared, int warp)
      : epilogue_{params}, slab_(shared, warp), first_row_(kWarpRows * warp / Slab::kRows * Slab::kRows) {}

  // A tile's reduction starts: the time to load what `take` will need.
  __device__ void begin(const Tile&) {}

  // Does an even share of the work, so that `calls` calls finish it. Where slices are many, the second warpgroup
  // takes its own half a period later, so that one of the two can keep the tensor cores busy.
  __device__ void advance(int calls) {
    const int lag = Epilogue::kSlices > 1 && first_row_ >= kBox ? calls / 2 : 0;
#pragma unroll 1
    for (credit_ += 2 * Epilogue::kSlices; slice_ < slices_ && credit_ > lag; credit_ -= calls, ++slice_) {
      if (slice_ == Epilogue::kSlices) slab_.fill(second_half_);
      epilogue_.run(patch_, slab_, slice_);
    }
  }

  // Turns to a new tile, whose accumulators need not be ready yet. The last one must be gone.
  __device__ void open(const Tile& tile) {
    patch_ = {tile.expert, tile.m + first_row_, tile.rows - first_row_, tile.block};
    slice_ = credit_ = 0;
    slices_ = patch_.rows <= 0 ? 0 : Slab::has_second(patch_, tile) ? 2 * Epilogue::kSlices : Epilogue::kSlices;
    epilogue_.open(patch_);
  }

  __device__ void take(const float (&accumulators)[128]) {
    const auto rounded = [&](int pair) { return round_pair<T>(accumulators[2 * pair], accumulators[2 * pair + 1]); };
    uint32_t first_half[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) first_half[i] = rounded(Slab::pair(0, i));
    slab_.fill(first_half);
#pragma unroll
    for (int i = 0; i < 32; ++i) second_half_[i] = rounded(Slab::pair(1, i));
  }

 protected:
  Epilogue epilogue_;

 private:
  using Slab = typename Epilogue::Slab;

  const Slab slab_;
  const int first_row_;
  Patch patch_{};
  int slice_ = 0, slices_ = 0, credit_ = 0;
  uint32_t second_half_[32];
};

}  // namespace megablocks::gemm
