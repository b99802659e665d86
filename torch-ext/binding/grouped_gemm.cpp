// The Hopper grouped GEMMs, one by one. Python has checked the shapes. Each returns false if it declines its operands.
#include "binding/admission.h"
#include "binding/operator.h"

namespace megablocks {
namespace {

#define MEGABLOCKS_EXTRA "Tensor? thin_rows, Tensor? thin_weights"

Groups groups_of(const Tensor& offsets, int64_t rows) { return {offsets.data<int>(), int(offsets.numel() - 1), rows}; }

bool declines(const Admission& admission) { return admission.refusal() || current_device().major != 9; }

bool cuda_grouped_matmul(const Tensor& x, const OptionalTensor& gather, const Tensor& weight,
                         const OptionalTensor& second, const TensorPair& extra, const OptionalTensor& bias,
                         const OptionalTensor& row_weights, const Tensor& offsets, const Tensor& out) {
  Admission admit(x);
  const Rows results = admit.rows(out);
  const Projection weights{admit.weights(weight, second), admit.bias(bias, weight.size(0), results.columns)};
  const Product product{admit.dtype(),      admit.rows(x, gather),            weights,
                        admit.extra(extra), groups_of(offsets, results.rows), x.stream()};
  if (declines(admit)) return false;
  gemm::matmul(product, data_or_null<float>(row_weights), results);
  return true;
}
MEGABLOCKS_OPERATOR(cuda_grouped_matmul, "Tensor x, Tensor? gather, Tensor weight, Tensor? second, " MEGABLOCKS_EXTRA
                                         ", Tensor? bias, Tensor? row_weights, Tensor offsets, Tensor! out");

bool cuda_activated_matmul(const Tensor& x, const OptionalTensor& gather, const Tensor& weight,
                           const OptionalTensor& second, const TensorPair& extra, const OptionalTensor& bias,
                           const Tensor& offsets, const ActivationArguments& activation, const OptionalTensor& preact,
                           const OptionalTensor& activated) {
  Admission admit(x);
  const Rows rows = admit.rows(x, gather), preact_rows = admit.rows(preact), activated_rows = admit.rows(activated);
  const Projection up =
      admit.projection(admit.weights(weight, second), weight.size(0), bias, activation_of(activation));
  const Groups groups = groups_of(offsets, gather ? gather->numel() : rows.rows);
  const Product product{admit.dtype(), rows, up, admit.extra(extra), groups, x.stream()};
  if (declines(admit)) return false;
  gemm::activated_matmul(product, preact_rows, activated_rows);
  return true;
}
MEGABLOCKS_OPERATOR(cuda_activated_matmul,
                    "Tensor x, Tensor? gather, Tensor weight, Tensor? second, " MEGABLOCKS_EXTRA
                    ", Tensor? bias, Tensor offsets, " MEGABLOCKS_ACTIVATION ", Tensor!? preact, Tensor!? activated");

// Its results, or nothing. They are allocated here because the width of the partials is this kernel's own.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> cuda_activation_grad_matmul(
    const Tensor& grad, const OptionalTensor& gather, const Tensor& weight, const TensorPair& extra,
    const Tensor& offsets, const Tensor& preact, const OptionalTensor& row_weights,
    const ActivationArguments& activation) try {
  Admission admit(grad);
  const Rows preact_rows = admit.rows(preact);
  const Projection weights{admit.weights(weight, std::nullopt), nullptr, activation_of(activation)};
  const int64_t rows = preact_rows.rows;
  const Product product{admit.dtype(),      admit.rows(grad, gather), weights,
                        admit.extra(extra), groups_of(offsets, rows), grad.stream()};
  if (declines(admit)) return {};
  Tensor grad_preact = preact.new_like(), weighted = preact.new_empty({rows, weights.outputs});
  Tensor partials = preact.new_empty({rows, gemm::kProducts.partials_in_row(weights.outputs)}, Dtype::kFloat32);
  gemm::activation_grad_matmul(product, {preact_rows, data_or_null<float>(row_weights), admit.rows(grad_preact),
                                         admit.rows(weighted), partials.data<float>()});
  return {std::move(grad_preact), std::move(weighted), std::move(partials)};
} catch (const std::bad_alloc&) {
  return {};
}
MEGABLOCKS_OPERATOR(cuda_activation_grad_matmul,
                    "Tensor grad, Tensor? gather, Tensor weight, " MEGABLOCKS_EXTRA
                    ", Tensor offsets, Tensor preact, Tensor? row_weights, " MEGABLOCKS_ACTIVATION);

bool cuda_weight_grad_matmul(const Tensor& x, const OptionalTensor& gather, const Tensor& y, const Tensor& offsets,
                             const OptionalTensor& row_weights, bool sum_x, bool add, const Tensor& out,
                             const OptionalTensor& second, const OptionalTensor& sums) try {
  Admission admit(x);
  const Rows x_rows = admit.rows(x, gather), y_rows = admit.rows(y);
  const auto gradient = add ? admit.buffer(out, second) : gemm::Gradient{admit.weights(out, second)};
  if (declines(admit)) return false;
  gemm::weight_grad_matmul(admit.dtype(), x_rows, y_rows, groups_of(offsets, y_rows.rows), gradient,
                           {data_or_null(sums), data_or_null<float>(row_weights), sum_x}, x.stream());
  return true;
} catch (const std::bad_alloc&) {
  return false;
}
MEGABLOCKS_OPERATOR(cuda_weight_grad_matmul,
                    "Tensor x, Tensor? gather, Tensor y, Tensor offsets, Tensor? row_weights, bool sum_x, bool add, "
                    "Tensor! out, Tensor!? second, Tensor!? sums");

}  // namespace
}  // namespace megablocks
