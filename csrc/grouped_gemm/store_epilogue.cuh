// The epilogue that only stores the result: by TMA, straight from the slab.
#pragma once

#include "grouped_gemm/drain.cuh"

namespace megablocks::gemm {

// With a `ColumnSlab` the result is stored transposed.
template <class Slab_>
struct Store {
  using Params = Destination;
  using Slab = Slab_;
  static constexpr int kSlices = 1;
  static constexpr bool kTakesBias = true;
  const Params& out;

  __device__ void open(const Patch&) {}

  __device__ void run(const Patch& patch, const Slab& slab, unsigned half) const {
    if (!slab.publish()) return;
    const int rows = min(patch.rows, kWarpRows);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int box = 2 * half + i, n = out.n.first(patch.block, box);
      const int3 at = std::is_same_v<Slab, ColumnSlab> ? int3{patch.m, n, patch.expert}
                      : out.ragged                     ? int3{n, kWarpRows - rows, patch.m + rows}
                                                       : int3{n, patch.m, patch.expert};
      if (n < out.n.extent) ptx::tma_store(&out.parts[out.n.part(box)], at, slab.box(i));
    }
    ptx::commit_tma_stores();
  }
};

template <class T>
using StoreRows = SlabDrain<T, Store<RowSlab>>;

struct WeightedDestination {
  Destination out;
  const float* row_weights;
};

// The drain that multiplies each row by its weight, before it is rounded and stored.
template <class T>
class WeightedStore : public StoreRows<T> {
  using Base = StoreRows<T>;

 public:
  using Params = WeightedDestination;

  __device__ WeightedStore(const Params& params, Shared shared, int warp)
      : Base(params.out, shared, warp), params_(params), row_(kWarpRows * warp + threadIdx.x % 32 / 4) {}

  __device__ void begin(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) weights_[i] = __ldg(params_.row_weights + tile.m + min(row_ + 8 * i, tile.rows - 1));
  }

  __device__ void take(const float (&accumulators)[128]) {
    float weighted[128];
#pragma unroll
    for (int i = 0; i < 128; ++i) weighted[i] = accumulators[i] * weights_[i / 2 % 2];
    Base::take(weighted);
  }

 private:
  const Params& params_;
  const int row_;
  float weights_[2];
};

}  // namespace megablocks::gemm
