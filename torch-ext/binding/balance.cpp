// The load-balancing loss. Each operator returns false for operands that the kernels do not take.
#include "routing/balance.h"

#include "binding/operator.h"

namespace megablocks {
namespace {

using Tensors = std::vector<Tensor>;

std::optional<Balance> balance_of(const Tensors& counts, const Tensor& beside, const Tensor& factors) {
  if (counts.size() > Balance::kMaxLayers || beside.dtype() == Dtype::kFloat64) return {};
  if (factors.dtype() != Dtype::kFloat32) return {};
  Balance balance{{}, 0, int(counts[0].numel()), factors.data<float>()};
  for (const Tensor& each : counts) {
    if (!each.lies_with(beside) || each.known_dtype() != Dtype::kInt32 || !each.is_contiguous()) return {};
    balance.layers[balance.layer_count++].counts = each.data<int>();
  }
  return balance;
}

// Python has checked the shapes. `loss` is a scalar, and `factors` has room for the partial sums too.
bool cuda_balancing_loss(const Tensors& counts, const Tensors& scores, double factor, const Tensor& factors,
                         const Tensor& loss) {
  auto balance = balance_of(counts, loss, factors);
  const auto dtype = scores[0].known_dtype();
  if (!balance || !is_one_of(dtype, {Dtype::kBFloat16, Dtype::kFloat16, Dtype::kFloat32})) return false;
  for (int layer = 0; layer < balance->layer_count; ++layer) {
    const Tensor& each = scores[layer];
    if (!each.lies_with(loss) || each.known_dtype() != dtype || !each.is_contiguous()) return false;
    balance->layers[layer].scores = each.data();
  }
  require(factors.numel() >= Balance::kScratch, "balancing loss: the scratch buffer is too small");
  balancing_loss(*balance, *dtype, scores[0].size(0), factor, {loss.data(), loss.dtype()}, loss.stream());
  return true;
}
MEGABLOCKS_OPERATOR(cuda_balancing_loss,
                    "Tensor[] counts, Tensor[] scores, float factor, Tensor! factors, Tensor! loss");

// `rows` is [layers, 1, E].
bool cuda_balancing_gradient(const Tensors& counts, const Tensor& factors, const Tensor& grad_loss,
                             const Tensor& rows) {
  const auto balance = balance_of(counts, rows, factors);
  if (!balance) return false;
  balancing_gradient(*balance, {grad_loss.data(), grad_loss.dtype()}, {rows.data(), rows.dtype(), rows.stride(0), 1},
                     rows.stream());
  return true;
}
MEGABLOCKS_OPERATOR(cuda_balancing_gradient, "Tensor[] counts, Tensor factors, Tensor grad_loss, Tensor! rows");

}  // namespace
}  // namespace megablocks
