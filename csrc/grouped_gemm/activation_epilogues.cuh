// The epilogues that apply the activation and its derivative. In both a lane works on two vectors of the
// pre-activation at a time, `a` and `b`, chosen so that the warp reads and writes whole lines under any gate.
#pragma once

#include "activation.cuh"
#include "grouped_gemm/store_epilogue.cuh"

namespace megablocks::gemm {

// Calls `body` with the activation. The two usual ones get copies without branches, which are a third shorter.
template <class Body>
__device__ __forceinline__ auto specialise(const Activation& activation, Body&& body) {
  const auto [function, gate, alpha, limit] = activation;
  if (function == Function::kSilu) return body(Activation{Function::kSilu});
  if (function == Function::kClampedSwiglu) return body(Activation{Function::kClampedSwiglu, gate, alpha, limit});
  return body(activation);
}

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

  __device__ uint4 apply(uint4 gate_vector, uint4 up_vector) const {
    return specialise(p.activation, [&](const Activation& activation) {
      float gate[8], up[8], value[8], slope[8];
      widen_vector<T>(gate_vector, gate);
      activate(activation, gate, value, slope);
      if constexpr (kGate != Gate::kNone) {
        widen_vector<T>(up_vector, up);
        gate_factor(activation, up, slope);
#pragma unroll
        for (int i = 0; i < 8; ++i) value[i] *= up[i];
      }
      return round_vector<T>(value);
    });
  }
};

struct ActivationGradParams {
  Matrix preact, grad_preact, weighted;
  const float* row_weights;
  float* partials;
  int chunks;  // in a row of `weighted`
  Activation activation;
};

// The tile is g, the gradient of the activated rows before their routing weight s. With v = activation(preact):
//   grad_preact = s g v',   weighted = s v,   partials = the sum of g v over each 128 features.
//
// A lane has eight features. They are neighbours, so that `a` and `b` are their gate and their up; but under an
// interleaved gate they are two quads 64 apart, and each quad's gate and up fill one vector.
template <class T, Gate kGate>
struct ActivationGrad {
  using Params = ActivationGradParams;
  using Slab = RowSlab;
  static constexpr int kSlices = 8;  // of 2 rows; 16 lanes take a row
  static constexpr bool kTakesBias = false;
  static constexpr bool kGated = kGate != Gate::kNone, kInterleaved = kGate == Gate::kInterleaved;
  const Params& p;
  uint4 next_a{}, next_b{};  // loaded a whole slice ahead: beside the operands' traffic even L2 takes 1,000 cycles
  float weights = 1.f;       // lane l has row l % 16's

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
    const float weight = __shfl_sync(~0u, weights, row);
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
    const auto [weighted, dots] =
        specialise(p.activation, [&](const Activation& f) { return differentiate(f, tile, weight, a, b); });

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

    // The row of the slab is used up, and now keeps each lane's share of the partial.
    const float dot = (at.real_a ? dots.x : 0.f) + ((kInterleaved ? at.real_b : at.real_a) ? dots.y : 0.f);
    __syncwarp();
    ptx::store_shared(slab.at(row, lane / 4) + 4 * (lane % 4), dot);
    if (slice % kSlices == kSlices - 1) store_partials(patch, slab, slice / kSlices);
  }

  struct Results {
    uint4 weighted;
    float2 dots;  // of each quad
  };

  // Replaces `a` and `b` with their gradients.
  __device__ static Results differentiate(const Activation& activation, uint4 tile, float weight, uint4& a, uint4& b) {
    float grad[8], gate[8], up[8], value[8], gate_slope[8], up_slope[8], dots[2] = {};
    widen_vector<T>(a, gate);
    activate(activation, gate, value, gate_slope);
    if constexpr (kGated) {
      widen_vector<T>(b, up);
      gate_factor(activation, up, up_slope);
    }
    widen_vector<T>(tile, grad);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float scaled = grad[i] * weight;
      if constexpr (kGated) up_slope[i] *= value[i] * scaled, gate_slope[i] *= up[i], value[i] *= up[i];
      gate_slope[i] *= scaled;
      dots[i / 4] = fmaf(grad[i], value[i], dots[i / 4]);
      value[i] *= weight;
    }
    a = round_vector<T>(gate_slope);
    if constexpr (kGated) b = round_vector<T>(up_slope);
    return {round_vector<T>(value), {dots[0], dots[1]}};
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
    store_if(side == 0 && row < patch.rows, p.partials + partial, sum);
  }
};

}  // namespace megablocks::gemm
