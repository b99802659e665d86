// The epilogues that apply the activation and its derivative. In both a lane works on two vectors of the
// pre-activation at a time, `a` and `b`, chosen so that the warp reads and writes whole lines under any gate.
#pragma once

#include "grouped_gemm/activation_vectors.cuh"
#include "grouped_gemm/store_epilogue.cuh"
#include "products.h"

namespace megablocks::gemm {

struct ActivateParams {
  Destination preact;
  bool keep_preact;
  Matrix activated;  // may have no data
  Activation activation;
};

// The tile is the pre-activation. Under a concatenated gate its boxes are paired (see `Columns`).
template <class T, Gate kGate>
struct Activate {
  using Params = ActivateParams;
  using Slab = RowSlab;
  static constexpr int kSlices = 4;  // of 4 rows; 8 lanes take a row, each a vector from both boxes
  static constexpr bool kTakesBias = true;
  static constexpr bool kPaired = kGate == Gate::kConcatenated;
  const Params& p;

  __device__ void open(const Patch&) {}

  __device__ void run(const Patch& patch, const Slab& slab, unsigned slice) {
    if (p.keep_preact && slice % kSlices == 0) Store<Slab>{p.preact}.run(patch, slab, slice / kSlices);
    if (!p.activated.data) return;

    const unsigned lane = threadIdx.x % 32, row = 4 * (slice % kSlices) + lane / 8;
    uint4 a = ptx::load_shared16(slab.at(row, lane % 8)), b = ptx::load_shared16(slab.at(row, 8 + lane % 8));
    const int m = patch.m + row, chunk = (2 * patch.block + slice / kSlices) * (kPaired ? 8 : 16) + lane % 8;
    const int chunks = p.preact.n.extent / 8;
    const bool real_a = int(row) < patch.rows && chunk < chunks, real_b = real_a && chunk + 8 < chunks;
    if constexpr (kGate == Gate::kNone) {
#pragma unroll 1
      for (int i = 0; i < 2; ++i) store_if(i ? real_b : real_a, p.activated.at(m, chunk + 8 * i), apply(i ? b : a, {}));
    } else if constexpr (kPaired) {
      store_if(real_a, p.activated.at(m, chunk), apply(a, b));
    } else {
      deinterleave(a, b);
      const uint4 result = apply(a, b);
      store_if(real_a, p.activated.half_at(m, chunk), uint2{result.x, result.y});
      store_if(real_b, p.activated.half_at(m, chunk + 8), uint2{result.z, result.w});
    }
  }

  __device__ uint4 apply(uint4 gate, uint4 up) const {
    return activate_vector<T, kGate != Gate::kNone>(p.activation, gate, up);
  }
};

struct ActivationGradParams {
  Matrix preact, grad_preact, weighted;
  const float* row_weights;
  float* partials;
  int chunks;  // in a row of `weighted`
  Activation activation;

  ActivationGradParams(const ActivationGradients& g, const Activation& activation)
      : preact(matrix_of(g.preact)), grad_preact(matrix_of(g.grad_preact)), weighted(matrix_of(g.weighted)),
        row_weights(g.row_weights), partials(g.partials), chunks(g.weighted.columns / 8), activation(activation) {}

  // Is shown each vector of grad_preact. 16 neighbouring lanes have 128 neighbouring columns.
  __device__ void also_store(bool, int, int, uint4) const {}
};

// The tile is the gradient of the activated rows before their routing weight. A partial covers 128 features.
//
// A lane has eight features. They are neighbours, so that `a` and `b` are their gate and their up; but under an
// interleaved gate they are two quads 64 apart, and each quad's gate and up fill one vector.
template <class T, Gate kGate, class InSlab = T, class Params_ = ActivationGradParams>
struct ActivationGrad {
  using Params = Params_;
  using Slab = RowSlab;
  static constexpr int kSlices = 8;  // of 2 rows; 16 lanes take a row
  static constexpr bool kTakesBias = false;
  static constexpr bool kGated = kGate != Gate::kNone, kInterleaved = kGate == Gate::kInterleaved;
  static constexpr bool kScaled = !std::is_same_v<T, InSlab>;  // see scaled_drain.cuh
  const Params& p;
  uint4 next_a{}, next_b{};  // loaded a whole slice ahead: beside the operands' traffic even L2 takes 1,000 cycles
  float weights = 1.f;       // lane l has row l % 16's ...
  float units = 1.f;         // ... and if kScaled, what that row of the slab is to be multiplied by

  struct Place {
    int m, a, b;  // the row, and the chunks of the two vectors in it
    bool real_a, real_b;
  };

  __device__ static int row_of(unsigned slice) { return 2 * (slice % kSlices) + threadIdx.x / 16 % 2; }

  __device__ Place place(const Patch& patch, unsigned slice) const {
    const int chunks = kInterleaved ? 2 * p.chunks : p.chunks, row = row_of(slice), half = slice / kSlices;
    const int a = (2 * patch.block + half) * (kInterleaved ? 32 : 16) + threadIdx.x % 16;
    const int b = a + (kInterleaved ? 16 : chunks);
    const bool real = half < 2 && row < patch.rows && a < chunks;
    return {patch.m + row, a, b, real, real && kGated && (!kInterleaved || b < chunks)};
  }

  __device__ void load(const Patch& patch, unsigned slice) {
    const Place at = place(patch, slice);
    if (at.real_a) next_a = __ldcs(p.preact.at(at.m, at.a));
    if (at.real_b) next_b = __ldcs(p.preact.at(at.m, at.b));
  }

  __device__ void open(const Patch& patch) {
    const int row = threadIdx.x % 16;
    load(patch, 0);
    if (row < patch.rows && p.row_weights) weights = __ldg(p.row_weights + patch.m + row);
  }

  __device__ void run(const Patch& patch, const Slab& slab, unsigned slice) {
    const unsigned lane = threadIdx.x % 16, row = row_of(slice);
    const float weight = __shfl_sync(~0u, weights, row), unit = kScaled ? __shfl_sync(~0u, units, row) : 1.f;
    uint4 tile, a = next_a, b = next_b;
    if constexpr (kInterleaved) {
      const uint2 low = ptx::load_shared8(slab.at(row, lane / 2) + 8 * (lane % 2));
      const uint2 high = ptx::load_shared8(slab.at(row, 8 + lane / 2) + 8 * (lane % 2));
      tile = {low.x, low.y, high.x, high.y};
      deinterleave(a, b);
    } else {
      tile = ptx::load_shared16(slab.at(row, lane));
    }
    load(patch, slice + 1);
    const auto [weighted, dots] = differentiate_vector<T, kGated, InSlab>(p.activation, tile, weight, a, b, unit);

    const Place at = place(patch, slice);
    if constexpr (kInterleaved) {
      interleave(a, b);
      store_if(at.real_a, p.weighted.half_at(at.m, at.a), uint2{weighted.x, weighted.y});
      store_if(at.real_b, p.weighted.half_at(at.m, at.b), uint2{weighted.z, weighted.w});
    } else {
      store_if(at.real_a, p.weighted.at(at.m, at.a), weighted);
    }
    store_if(at.real_a, p.grad_preact.at(at.m, at.a), a);
    store_if(at.real_b, p.grad_preact.at(at.m, at.b), b);
    p.also_store(at.real_a, at.m, at.a, a);
    if constexpr (kGated) p.also_store(at.real_b, at.m, at.b, b);

    // The row of the slab is used up, and now keeps each lane's share of the partial.
    const float dot = (at.real_a ? dots.x : 0.f) + ((kInterleaved ? at.real_b : at.real_a) ? dots.y : 0.f);
    __syncwarp();
    ptx::store_shared(slab.at(row, lane / 4) + 4 * (lane % 4), dot);
    if (slice % kSlices == kSlices - 1) store_partials(patch, slab, slice / kSlices);
  }

  // Two lanes sum a row's 16 shares.
  __device__ void store_partials(const Patch& patch, const Slab& slab, int half) const {
    const int row = threadIdx.x % 16, side = threadIdx.x / 16 % 2;
    __syncwarp();
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 v = ptx::load_shared16(slab.at(row, 2 * side + i));
      sum += (__uint_as_float(v.x) + __uint_as_float(v.y)) + (__uint_as_float(v.z) + __uint_as_float(v.w));
    }
    sum += __shfl_xor_sync(~0u, sum, 16);
    const uint32_t partial = (patch.m + row) * ((p.chunks + 15u) / 16) + 2 * patch.block + half;
    store_if(side == 0 && row < patch.rows, p.partials + partial, sum * units);
  }
};

}  // namespace megablocks::gemm
