// What becomes of the packed GEMM's results, once they are rows again. Four threads take a row of a strip, and each
// has two vectors of it, `a` and `b`: one from either half, or to activate an interleaved gate two neighbours.
#pragma once

#include "grouped_gemm/activation_vectors.cuh"
#include "packed/pipeline.cuh"
#include "packed/shuffle.cuh"

namespace megablocks::packed {

struct Results {
  bool plain;          // or else they pass through the activation, or if the weights are flipped through its derivative
  gemm::Matrix out;    // the product, the activated rows, or the weighted ones
  gemm::Matrix preact, grad_preact;
  const float* row_weights;
  float* partials;  // one for each strip
  Activation activation;
  bool shuffled;  // the activated rows
};

template <bool kFlipped>
class Epilogue {
 public:
  // What a row needs from global memory in backward. It is loaded a chunk ahead. Forward loads nothing so early, or it
  // would also wait for the next tile's scales.
  struct Loaded {
    float weight = 1.f;
    uint4 preact[2][2] = {};  // for `a` and for `b`
  };

  __device__ Epilogue(const Problem& problem, const Results& results, int strip)
      : r_(results), strip_(strip), strips_(problem.strips) {
#pragma unroll
    for (int i = 0; i < 2; ++i) chunks_[i] = problem.column_of(problem.half(strip, vector(i) / 4)) / 8 + vector(i) % 4;
  }

  // Which of the strip's eight `a` and `b` are.
  __device__ int vector(int i) const { return !kFlipped && interleaved() ? 2 * (lane() % 4) + i : lane() % 4 + 4 * i; }

  __device__ __forceinline__ Loaded load(int m) const {
    Loaded loaded;
    if (kFlipped && r_.row_weights) loaded.weight = r_.row_weights[m];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!kFlipped || r_.plain) break;
      loaded.preact[i][0] = __ldcs(r_.preact.at(m, preact_chunk(chunks_[i], 0)));
      if (gated()) loaded.preact[i][1] = __ldcs(r_.preact.at(m, preact_chunk(chunks_[i], 1)));
    }
    return loaded;
  }

  // Called by whole warps.
  __device__ __forceinline__ void store(bool real, int m, uint4 a, uint4 b, const Loaded& loaded) const {
    if (r_.plain) {
      if (r_.row_weights && real) {
        const float weight = kFlipped ? loaded.weight : r_.row_weights[m];
        a = times(a, weight), b = times(b, weight);
      }
      store_both(real, r_.out, m, a, b);
    } else if constexpr (kFlipped) {
      differentiate(real, m, a, b, loaded);
    } else {
      if (r_.preact.data) store_both(real, r_.preact, m, a, b);
      if (r_.out.data) activate(real, m, a, b);
    }
  }

 private:
  __device__ bool gated() const { return r_.activation.gate != Gate::kNone; }
  __device__ bool interleaved() const { return r_.activation.gate == Gate::kInterleaved; }

  // The two vectors of the pre-activation behind a vector of features.
  __device__ int preact_chunk(int chunk, int second) const {
    return interleaved() ? 2 * chunk + second : chunk + second * strips_ * (kStrip / 8);
  }

  __device__ static uint4 times(uint4 vector, float weight) {
    float values[8];
    gemm::widen_vector<bfloat16>(vector, values);
#pragma unroll
    for (float& value : values) value *= weight;
    return gemm::round_vector<bfloat16>(values);
  }

  __device__ void store_both(bool real, const gemm::Matrix& to, int m, uint4 a, uint4 b) const {
    gemm::store_if(real, to.at(m, chunks_[0]), a);
    gemm::store_if(real, to.at(m, chunks_[1]), b);
  }

  __device__ __forceinline__ void activate(bool real, int m, uint4 a, uint4 b) const {
    if (interleaved()) gemm::deinterleave(a, b);
#pragma unroll 1
    for (int i = 0; i < (gated() ? 1 : 2); ++i, a = b) {
      const uint4 v = gated() ? gemm::activate_vector<bfloat16, true>(r_.activation, a, b)
                              : gemm::activate_vector<bfloat16, false>(r_.activation, a);
      gemm::store_if(real, r_.out.at(m, (chunks_[0] >> interleaved()) + 4 * i), r_.shuffled ? shuffle_block(v) : v);
    }
  }

  __device__ __forceinline__ void differentiate(bool real, int m, uint4 a, uint4 b, Loaded loaded) const {
    float sum = 0.f;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const int chunk = chunks_[0] + 4 * i;
      uint4 &gate = loaded.preact[0][0], &up = loaded.preact[0][1];
      if (interleaved()) gemm::deinterleave(gate, up);
      const auto [weighted, dots] =
          gated() ? gemm::differentiate_vector<bfloat16, true>(r_.activation, a, loaded.weight, gate, up)
                  : gemm::differentiate_vector<bfloat16, false>(r_.activation, a, loaded.weight, gate, up);
      if (interleaved()) gemm::interleave(gate, up);
      gemm::store_if(real, r_.out.at(m, chunk), weighted);
      gemm::store_if(real, r_.grad_preact.at(m, preact_chunk(chunk, 0)), gate);
      gemm::store_if(real && gated(), r_.grad_preact.at(m, preact_chunk(chunk, 1)), up);
      sum += dots.x + dots.y;
      a = b, gate = loaded.preact[1][0], up = loaded.preact[1][1];
    }
    sum += __shfl_xor_sync(kFullWarp, sum, 1);
    sum += __shfl_xor_sync(kFullWarp, sum, 2);
    gemm::store_if(real && lane() % 4 == 0, r_.partials + int64_t{m} * strips_ + strip_, sum);
  }

  const Results& r_;
  const int strip_, strips_;
  int chunks_[2];  // of `a` and `b` in a row of the product
};

}  // namespace megablocks::packed
