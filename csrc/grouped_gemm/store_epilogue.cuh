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

}  // namespace megablocks::gemm
