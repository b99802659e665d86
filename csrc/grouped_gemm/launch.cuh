// Picks the kernel for a dtype and a layout of the weights, and launches it.
#pragma once

#include "grouped_gemm/kernel.cuh"
#include "grouped_gemm/plan.h"

namespace megablocks::gemm {

inline LaunchConfig config_of(const Plan& plan, cudaStream_t stream) {
  return {unsigned(kClusterSize * plan.clusters), kThreads, Shared::kBytes, stream, Start::kEarly};
}

template <Form kForm, template <class> class Drain, class Params>
void launch_form(Dtype dtype, const Plan& plan, const void* bias, const Params& params, cudaStream_t stream) {
  visit<bfloat16, float16>(dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(grouped_gemm_kernel<T, Reduction<T, kForm>, Drain<T>>, config_of(plan, stream), plan.problem,
           static_cast<const T*>(bias), params);
  });
}

template <template <class> class Drain, class Params>
void launch_rows(const Product& product, const Plan& plan, const Params& params) {
  const auto& [dtype, x, weights, extra, groups, stream] = product;
  if (weights.column_major) launch_form<Form::kRowsNMajor, Drain>(dtype, plan, weights.bias, params, stream);
  else launch_form<Form::kRowsKMajor, Drain>(dtype, plan, weights.bias, params, stream);
}

// Calls `body` with the gate as a constant.
template <class Body>
void with_gate(Gate gate, Body&& body) {
  if (gate == Gate::kConcatenated) body(std::integral_constant<Gate, Gate::kConcatenated>{});
  if (gate == Gate::kNone) body(std::integral_constant<Gate, Gate::kNone>{});
  if (gate == Gate::kInterleaved) body(std::integral_constant<Gate, Gate::kInterleaved>{});
}

}  // namespace megablocks::gemm
