// The fused activations on the device. A gated one is `activate(gate) * gate_factor(up)`.
#pragma once

#include "activation.h"

namespace megablocks {

// 1 / (1 + 2^-x) in two special-function instructions; exact at both infinities.
__device__ __forceinline__ float sigmoid_base2(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.f + power));
  return result;
}

// The function and its derivative at each x. One branch serves all N values, and a caller that ignores `slope` does
// not pay for it. Comparisons are written so that NaN passes through, as it does in PyTorch.
template <int N>
__device__ __forceinline__ void activate(const Activation& activation, const float (&x)[N], float (&value)[N],
                                         float (&slope)[N]) {
  constexpr float kLog2e = 1.4426950409f;
  const auto each = [](auto&& body) {
#pragma unroll
    for (int i = 0; i < N; ++i) body(i);
  };
  if (activation.function == Function::kSilu) {
    each([&](int i) {
      const float s = sigmoid_base2(kLog2e * x[i]);
      value[i] = x[i] * s;
      slope[i] = fmaf(value[i], 1.f - s, s);
    });
  } else if (activation.function >= Function::kClampedSwiglu) {
    each([&](int i) {
      const float clamped = x[i] > activation.limit ? activation.limit : x[i];
      const float s = sigmoid_base2(kLog2e * activation.alpha * clamped);
      value[i] = clamped * s;
      slope[i] = float(x[i] <= activation.limit) * fmaf(activation.alpha * value[i], 1.f - s, s);
    });
  } else if (activation.function == Function::kGeluTanh) {
    each([&](int i) {
      // (1 + tanh(u)) / 2 is sigmoid(2u), with 2u = kLinear x + kCubic x^3.
      constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
      const float square = x[i] * x[i];
      const float s = sigmoid_base2(x[i] * fmaf(kLog2e * kCubic, square, kLog2e * kLinear));
      value[i] = x[i] * s;
      slope[i] = fmaf(value[i] * (1.f - s), fmaf(3.f * kCubic, square, kLinear), s);
    });
  } else if (activation.function == Function::kGelu) {
    each([&](int i) {
      const float cdf = fmaf(0.5f, erff(0.7071067812f * x[i]), 0.5f);
      value[i] = x[i] * cdf;
      slope[i] = fmaf(0.3989422804f * x[i], __expf(-0.5f * x[i] * x[i]), cdf);
    });
  } else if (activation.function == Function::kIdentity) {
    each([&](int i) { value[i] = x[i], slope[i] = 1.f; });
  } else {
    const bool squared = activation.function == Function::kRelu2;
    each([&](int i) {
      const float positive = x[i] < 0.f ? 0.f : x[i];
      value[i] = squared ? positive * positive : positive;
      slope[i] = squared ? 2.f * positive : float(x[i] > 0.f);
    });
  }
}

// Turns each `up` into what multiplies the activated gate, and gives that factor's derivative. Without a branch,
// the caller need not hold all N of both in registers.
template <int N>
__device__ __forceinline__ void gate_factor(const Activation& activation, float (&up)[N], float (&slope)[N]) {
  const bool clamped = activation.function >= Function::kClampedSwiglu;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const bool outside = clamped && fabsf(up[i]) > activation.limit;
    slope[i] = outside ? 0.f : 1.f;
    if (outside) up[i] = copysignf(activation.limit, up[i]);
    if (activation.function == Function::kClampedSwiglu) up[i] += 1.f;
  }
}

}  // namespace megablocks
