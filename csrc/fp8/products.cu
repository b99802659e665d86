// The dense grouped GEMM, with another reduction. A step of 128 FP8 values has the bytes of a step of 64 in bfloat16,
// so to the loaders the operands are 16-bit matrices of half the width.
#include "common/scratch.h"
#include "fp8/casts.h"
#include "fp8/epilogues.cuh"
#include "fp8/factors.h"
#include "fp8/reduction.cuh"
#include "grouped_gemm/launch.cuh"

namespace megablocks::fp8 {
namespace {

// A product's plan, and the casts that are made for it alone.
class Operands {
 public:
  Operands(const Product& given, gemm::Join join)
      : product_(given),
        rows_(given.x.scales ? 0 : rows_bytes(given.x.rows, given.x.columns)),
        codes_(needs_codes() ? given.weights.count * part_size() : 0),
        scales_(needs_codes() && is_dense() ? 4 * given.weights.count * part_scales() : 0) {
    auto& [dtype, x, weights, extra, groups, stream] = product_;
    if (!x.scales) {
      x = rows_in(rows_.data(), x.rows, x.columns), x.gather = given.x.gather;
      cast_rows(given.x, x, stream);
    }
    if (is_dense() || weights.flipped) use_row_major_codes();
    if (join == gemm::Join::kPairedAlongN) weights = weights.in_parts();

    Product halved = product_;
    halved.x.columns /= 2, halved.x.pitch /= 2, halved.x.scales = nullptr, halved.weights.inputs /= 2;
    for (Weights::Part& part : halved.weights.parts) part.pitch /= 2, part.expert_stride /= 2;
    plan_ = gemm::plan_rows(halved, join);
  }

  gemm::Columns columns() const { return plan_.problem.shape.n; }

  template <class Drain>
  void multiply(const typename Drain::Params& params) const {
    const auto& [dtype, x, weights, extra, groups, stream] = product_;
    gemm::Problem problem = plan_.problem;
    const Scratch factors(factors_bytes(problem.shape, groups.rows));
    problem.factors = make_factors(problem.shape, x, groups.rows, weights, factors.data(), stream);
    launch(gemm::grouped_gemm_kernel<bfloat16, Reduction, Drain>, gemm::config_of(plan_, stream), problem,
           static_cast<const bfloat16*>(weights.bias), params);
  }

 private:
  bool is_dense() const { return product_.weights.format == Format::kDense; }
  bool needs_codes() const { return is_dense() ? !product_.weights.parts[0].casts : product_.weights.flipped; }
  int64_t part_size() const {
    return int64_t{product_.groups.experts} * product_.weights.outputs * product_.weights.inputs;
  }
  int64_t part_scales() const {
    return product_.groups.experts * blocks_in(product_.weights.outputs) * blocks_in(product_.weights.inputs);
  }

  void use_row_major_codes() {
    Weights& weights = product_.weights;
    const Weights stored = weights.flipped ? weights.transposed() : weights;
    const int experts = product_.groups.experts;
    for (int i = 0; i < weights.count; ++i) {
      Weights::Part& part = weights.parts[i];
      Casts casts{};
      if (needs_codes()) {
        (weights.flipped ? casts.flipped : casts.codes) = codes_.data<uint8_t>() + i * part_size();
        casts.scales = scales_.data<float>() + i * part_scales();
        cast_weights(stored, i, experts, casts, product_.stream);
      } else {
        casts = Casts::in(part.casts, experts, stored.outputs, stored.inputs);
      }
      part.values = weights.flipped ? casts.flipped : casts.codes;
      part.pitch = weights.inputs, part.expert_stride = part.pitch * weights.outputs;
      if (is_dense()) part.scales = casts.scales;
    }
    if (weights.count == 1) weights.parts[1] = weights.parts[0];
    const uint32_t across = blocks_in(stored.inputs);
    if (is_dense()) weights.scaling = {ScaleType::kFloat32, 7, 7, uint32_t(blocks_in(stored.outputs) * across), across};
    weights.format = Format::kFp8, weights.column_major = false;
  }

  Product product_;
  const Scratch rows_, codes_, scales_;
  gemm::Plan plan_;
};

}  // namespace

void matmul(const Product& product, const float* row_weights, const Rows& out) {
  const Operands operands(product, gemm::Join::kAlongK);
  const gemm::Destination destination = gemm::destination_of(out, operands.columns());
  if (row_weights) operands.multiply<gemm::WeightedStore<bfloat16>>({destination, row_weights});
  else operands.multiply<gemm::StoreRows<bfloat16>>(destination);
}

void activated_matmul(const Product& product, const Rows& preact, const Rows& activated) {
  const Operands operands(product, gemm::Join::kPairedAlongN);
  const ActivateParams params{gemm::matrix_of(preact), RowWriter(activated), int(activated.columns / 8),
                              product.weights.activation};
  gemm::with_gate(params.activation.gate,
                  [&](auto gate) { operands.multiply<gemm::SlabDrain<bfloat16, Activate<gate>>>(params); });
}

void activation_grad_matmul(const Product& product, const ActivationGradients& gradients) {
  const Operands operands(product, gemm::Join::kAlongK);
  const ActivationGradParams params{{gradients, product.weights.activation}, RowWriter(gradients.cast)};
  gemm::with_gate(params.activation.gate,
                  [&](auto gate) { operands.multiply<gemm::SlabDrain<bfloat16, ActivationGrad<gate>>>(params); });
}

}  // namespace megablocks::fp8
