// The products that apply the activation or its derivative to their result.
#include "grouped_gemm/activation_epilogues.cuh"
#include "grouped_gemm/launch.cuh"

namespace megablocks::gemm {
namespace {

template <Gate kGate>
struct Gated {
  template <class T>
  using Forward = SlabDrain<T, Activate<T, kGate>>;
  template <class T>
  using Backward = SlabDrain<T, ActivationGrad<T, kGate>>;
};

template <class Body>
void with_gate(Gate gate, Body&& body) {
  if (gate == Gate::kConcatenated) body(std::integral_constant<Gate, Gate::kConcatenated>{});
  if (gate == Gate::kNone) body(std::integral_constant<Gate, Gate::kNone>{});
  if (gate == Gate::kInterleaved) body(std::integral_constant<Gate, Gate::kInterleaved>{});
}

}  // namespace

void activated_matmul(Dtype dtype, const Rows& x, const Projection& projection, const Groups& groups,
                      const Rows& preact, const Rows& activated, cudaStream_t stream) {
  const Plan plan = plan_rows(x, projection.in_parts(), Join::kPairedAlongN, groups, stream);
  const ActivateParams params{destination_of(preact, plan.problem.shape.n), preact.data != nullptr,
                              matrix_of(activated), projection.activation};
  with_gate(projection.activation.gate, [&](auto gate) {
    launch_rows<Gated<decltype(gate)::value>::template Forward>(dtype, projection, plan, projection.bias, params,
                                                                stream);
  });
}

void activation_grad_matmul(Dtype dtype, const Rows& grad, const Weights& weights, const Groups& groups,
                            const Activation& activation, const Rows& preact, const float* row_weights,
                            const Rows& grad_preact, const Rows& weighted, float* partials, cudaStream_t stream) {
  const ActivationGradParams params{matrix_of(preact), matrix_of(grad_preact), matrix_of(weighted), row_weights,
                                    partials,          weights.outputs / 8,    activation};
  const Plan plan = plan_rows(grad, weights, Join::kAlongK, groups, stream);
  with_gate(activation.gate, [&](auto gate) {
    launch_rows<Gated<decltype(gate)::value>::template Backward>(dtype, weights, plan, nullptr, params, stream);
  });
}

}  // namespace megablocks::gemm
