// Picks the kernel for a dtype and a layout of the weights, and launches it.
#pragma once

#include "grouped_gemm/kernel.cuh"
#include "grouped_gemm/plan.h"

namespace megablocks::gemm {

template <Form kForm, template <class> class Drain, class Params>
void launch_form(Dtype dtype, const Plan& plan, const void* bias, const Params& params, cudaStream_t stream) {
  const LaunchConfig config{unsigned(kClusterSize * plan.clusters), kThreads, Shared::kBytes, stream, Start::kEarly};
  visit<bfloat16, float16>(dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch(grouped_gemm_kernel<T, kForm, Drain<T>>, config, plan.problem, static_cast<const T*>(bias), params);
  });
}

template <template <class> class Drain, class Params>
void launch_rows(Dtype dtype, const Weights& weights, const Plan& plan, const void* bias, const Params& params,
                 cudaStream_t stream) {
  if (weights.column_major) {
    launch_form<Form::kRowsNMajor, Drain>(dtype, plan, bias, params, stream);
  } else {
    launch_form<Form::kRowsKMajor, Drain>(dtype, plan, bias, params, stream);
  }
}

}  // namespace megablocks::gemm
