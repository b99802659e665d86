// The products that apply the activation or its derivative to their result.
#include "grouped_gemm/launch.cuh"
#include "grouped_gemm/scaled_drain.cuh"

namespace megablocks::gemm {
namespace {

template <Gate kGate>
struct Gated {
  template <class T>
  using Forward = SlabDrain<T, Activate<T, kGate>>;
  template <class T>
  using Backward =
      std::conditional_t<std::is_same_v<T, bfloat16>, ScaledDrain<kGate>, SlabDrain<T, ActivationGrad<T, kGate>>>;
};

}  // namespace

void activated_matmul(const Product& given, const Rows& preact, const Rows& activated) {
  Product product = given;
  product.weights = given.weights.in_parts();
  const Activation& activation = product.weights.activation;
  const Plan plan = plan_rows(product, Join::kPairedAlongN);
  const ActivateParams params{destination_of(preact, plan.problem.shape.n), preact.data != nullptr,
                              matrix_of(activated), activation};
  with_gate(activation.gate, [&](auto gate) { launch_rows<Gated<gate>::template Forward>(product, plan, params); });
}

void activation_grad_matmul(const Product& product, const ActivationGradients& gradients) {
  const ActivationGradParams params(gradients, product.weights.activation);
  const Plan plan = plan_rows(product, Join::kAlongK);
  with_gate(params.activation.gate,
            [&](auto gate) { launch_rows<Gated<gate>::template Backward>(product, plan, params); });
}

}  // namespace megablocks::gemm
