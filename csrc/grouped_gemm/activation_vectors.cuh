// The activation and its derivative on vectors of eight features: the arithmetic of every GEMM's epilogues.
#pragma once

#include "activation.cuh"
#include "grouped_gemm/vectors.cuh"

namespace megablocks::gemm {

// Calls `body` with the activation. The two usual ones get copies without branches, which are a third shorter.
template <class Body>
__device__ __forceinline__ auto specialise(const Activation& activation, Body&& body) {
  const auto [function, gate, alpha, limit] = activation;
  if (function == Function::kSilu) return body(Activation{Function::kSilu});
  if (function == Function::kClampedSwiglu) return body(Activation{Function::kClampedSwiglu, gate, alpha, limit});
  return body(activation);
}

template <class T, bool kGated>
__device__ __forceinline__ uint4 activate_vector(const Activation& given, uint4 gate_vector, uint4 up_vector = {}) {
  return specialise(given, [&](const Activation& activation) {
    float gate[8], up[8], value[8], slope[8];
    widen_vector<T>(gate_vector, gate);
    activate(activation, gate, value, slope);
    if constexpr (kGated) {
      widen_vector<T>(up_vector, up);
      gate_factor(activation, up, slope);
#pragma unroll
      for (int i = 0; i < 8; ++i) value[i] *= up[i];
    }
    return round_vector<T>(value);
  });
}

struct Derivatives {
  uint4 weighted;
  float2 dots;  // of each quad
};

// `g` times `unit` is the gradient of the activated features before their routing weight s. With v = activation(gate,
// up), gives s v and the sums of g v, and replaces `gate_vector` and `up_vector` with their gradients, s g unit v'.
template <class T, bool kGated, class G = T>
__device__ __forceinline__ Derivatives differentiate_vector(const Activation& given, uint4 g, float s,
                                                            uint4& gate_vector, uint4& up_vector, float unit = 1.f) {
  return specialise(given, [&](const Activation& activation) -> Derivatives {
    float grad[8], gate[8], up[8], value[8], gate_slope[8], up_slope[8], dots[2] = {};
    widen_vector<T>(gate_vector, gate);
    activate(activation, gate, value, gate_slope);
    if constexpr (kGated) {
      widen_vector<T>(up_vector, up);
      gate_factor(activation, up, up_slope);
    }
    widen_vector<G>(g, grad);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float scaled = grad[i] * (s * unit);
      if constexpr (kGated) up_slope[i] *= value[i] * scaled, gate_slope[i] *= up[i], value[i] *= up[i];
      gate_slope[i] *= scaled;
      dots[i / 4] = fmaf(grad[i], value[i], dots[i / 4]);
      value[i] *= s;
    }
    gate_vector = round_vector<T>(gate_slope);
    if constexpr (kGated) up_vector = round_vector<T>(up_slope);
    return {round_vector<T>(value), {dots[0], dots[1]}};
  });
}

}  // namespace megablocks::gemm
