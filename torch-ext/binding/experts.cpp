// A whole layer: one operator for forward and two for backward. They allocate for themselves, which is quicker.
//
// Each first returns whether it ran. One that declines has changed none of its arguments. It also declines when memory
// runs out, since only Python can raise torch's own error for that.
#include "binding/admission.h"
#include "binding/operator.h"
#include "experts/passes.h"

namespace megablocks {

Scratch::Scratch(int64_t bytes) {
  if (bytes && aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &data_)) throw std::bad_alloc();
}

Scratch::~Scratch() {
  if (data_) aoti_torch_cuda_caching_allocator_raw_delete(data_);
}

namespace {

using Maybe = OptionalTensor;

#define MEGABLOCKS_ROW_MAP "Tensor? offsets, Tensor? row_tokens, Tensor? row_weights, Tensor? slot_rows"
using RowMapTensors = std::tuple<Maybe, Maybe, Maybe, Maybe>;

#define MEGABLOCKS_GRADIENTS \
  "bool rows, bool routing, bool gate_weight, bool weight, bool bias, Tensor!? gate_into, Tensor!? into"
using Wanted = std::tuple<bool, bool, bool, bool, bool, Maybe, Maybe>;
using Gradients = std::tuple<bool, Maybe, Maybe, Maybe, Maybe, Maybe>;  // in that order, after whether the pass ran

RowMap map_of(const Routing& routing, const RowMapTensors& tensors, const Maybe& group_sizes = std::nullopt) {
  const auto& [offsets, row_tokens, row_weights, slot_rows] = tensors;
  return {routing, data_or_null<int>(offsets), data_or_null<int>(row_tokens), data_or_null<float>(row_weights),
          data_or_null<int>(slot_rows), data_or_null<int>(group_sizes)};
}

// The result, unless `out` takes it. For training also the pre-activation, each group's size if asked, and the row map.
std::tuple<bool, Maybe, Maybe, Maybe, RowMapTensors> cuda_forward(const Tensor& x, const RoutingArguments& routing_given,
                                                                  const LayerArguments& layer_given, bool training,
                                                                  bool count, const Maybe& out) try {
  Admission admit(x);
  const auto [layer, routing] = admit.layer(x, routing_given, layer_given);
  if (admit.refusal() || (routing.sorted && !routing.counts.data)) return {};
  const Kernels kernels = choose(layer, routing, {current_device().major, training, settings.batch_invariant});
  if (kernels == Kernels::kNone) return {};

  Maybe result, preact, group_sizes;
  RowMapTensors map;
  if (!out) result = x.new_like();
  if (training) {
    auto& [offsets, row_tokens, row_weights, slot_rows] = map;
    preact = x.new_empty({routing.rows, layer.up.columns()});
    offsets = x.new_empty({routing.experts + 1}, Dtype::kInt32);
    if (!routing.sorted) {
      row_tokens = x.new_empty({routing.rows}, Dtype::kInt32);
      row_weights = x.new_empty({routing.rows}, Dtype::kFloat32);
      slot_rows = x.new_empty({routing.tokens, routing.top_k}, Dtype::kInt32);
      if (count) group_sizes = x.new_empty({routing.experts}, Dtype::kInt32);
    }
  }
  forward(kernels, {layer, map_of(routing, map, group_sizes), x.stream()}, x.data(), data_or_null(preact),
          data_or_null(out ? out : result));
  return {true, std::move(result), std::move(preact), std::move(group_sizes), std::move(map)};
} catch (const std::bad_alloc&) {
  return {};
}
MEGABLOCKS_OPERATOR(cuda_forward,
                    "Tensor x, " MEGABLOCKS_ROUTING ", " MEGABLOCKS_LAYER ", bool training, bool count, Tensor!? out");

// What the two backward operators share: their pass, and the places for one projection's gradients.
class Backward {
 public:
  // `tokens` is x or its gradient, and `rows` the pre-activation or its gradient.
  Backward(const Tensor& tokens, const Tensor& rows, const RoutingArguments& routing_given, const RowMapTensors& map,
           const LayerArguments& layer_given, const Wanted& wanted, bool has_gate)
      : admit_(tokens), tokens_(tokens) {
    const auto& [want_rows, want_routing, want_gate, want_weight, want_bias, gate_into, into] = wanted;
    const auto [layer, routing] = admit_.layer(tokens, routing_given, layer_given);
    weights_ = want_gate || want_weight, bias_ = want_bias;
    admit_.expect(rows.is_contiguous() && rows.is_aligned(16), "the pre-activation is not dense");
    admit_.expect(weights_ || !bias_, "a bias's gradient is a by-product of the weights'");
    admit_.expect(!has_gate || bool(gate_into) == bool(into), "gate and up are one product");
    if (into) buffer_ = gate_into ? admit_.buffer(*gate_into, into) : admit_.buffer(*into, std::nullopt);
    runs = !admit_.refusal() && choose(layer, routing, {current_device().major, true}) == Kernels::kDense;
    std::get<0>(results) = runs;
    if (runs) pass = {layer, map_of(routing, map), tokens.stream()};
  }

  // A new gradient is dense, and in its weight's order of dimensions, so that autograd adopts it without a copy.
  ParameterGradients allocate(const Projection& p) {
    auto& [ran, grad_rows, grad_routing, grad_gate, grad_weight, grad_bias] = results;
    if (bias_) grad_bias = tokens_.new_empty({pass.map.experts, p.columns()});
    if (!weights_ || buffer_.count) return {buffer_, data_or_null(grad_bias)};
    const auto new_part = [&] {
      const int64_t size = int64_t{p.outputs} * p.inputs;
      return tokens_.new_strided({pass.map.experts, p.outputs, p.inputs},
                                 {size, p.column_major ? 1 : p.inputs, p.column_major ? p.outputs : 1}, admit_.dtype());
    };
    grad_weight = new_part();
    if (p.count == 2) grad_gate = new_part();
    const Weights weights = grad_gate ? admit_.weights(*grad_gate, grad_weight) : admit_.weights(*grad_weight, {});
    return {{weights, gemm::Write::kStore}, data_or_null(grad_bias)};
  }

  bool runs;
  Pass pass{};
  Gradients results;

 private:
  Admission admit_;
  const Tensor& tokens_;
  gemm::Gradient buffer_{};
  bool weights_, bias_;
};

Gradients cuda_down_backward(const Tensor& grad, const Tensor& preact, const RoutingArguments& routing,
                             const RowMapTensors& map, const LayerArguments& layer, const Wanted& wanted,
                             const Maybe& bias_dots) try {
  Backward backward(grad, preact, routing, map, layer, wanted, false);
  if (!backward.runs) return {};
  auto& [ran, grad_preact, grad_routing, grad_gate, grad_weight, grad_bias] = backward.results;
  grad_preact = preact.new_like();
  if (std::get<1>(wanted)) grad_routing = std::get<1>(routing)->new_like();
  const auto matrix = [](const Maybe& tensor, int64_t row_stride) {
    return tensor ? Matrix{tensor->data(), tensor->dtype(), row_stride, 1} : Matrix{};
  };
  down_backward(backward.pass, grad.data(), preact.data(), matrix(bias_dots, backward.pass.map.experts),
                grad_preact->data(), matrix(grad_routing, 1), backward.allocate(backward.pass.layer.down));
  return std::move(backward.results);
} catch (const std::bad_alloc&) {
  return {};
}
MEGABLOCKS_OPERATOR(cuda_down_backward, "Tensor grad, Tensor preact, " MEGABLOCKS_ROUTING ", " MEGABLOCKS_ROW_MAP
                                        ", " MEGABLOCKS_LAYER ", " MEGABLOCKS_GRADIENTS ", Tensor? bias_dots");

Gradients cuda_up_backward(const Tensor& grad_preact, const Tensor& x, const RoutingArguments& routing,
                           const RowMapTensors& map, const LayerArguments& layer, const Wanted& wanted) try {
  Backward backward(x, grad_preact, routing, map, layer, wanted, bool(std::get<0>(layer)));
  if (!backward.runs) return {};
  if (std::get<0>(wanted)) {
    const Maybe& grad_x = std::get<1>(backward.results) = x.new_like();
    up_backward_to_tokens(backward.pass, grad_preact.data(), grad_x->data());
  }
  const ParameterGradients parameters = backward.allocate(backward.pass.layer.up);
  if (parameters.weights.count) up_backward_to_parameters(backward.pass, grad_preact.data(), x.data(), parameters);
  return std::move(backward.results);
} catch (const std::bad_alloc&) {
  return {};
}
MEGABLOCKS_OPERATOR(cuda_up_backward, "Tensor grad_preact, Tensor x, " MEGABLOCKS_ROUTING ", " MEGABLOCKS_ROW_MAP
                                      ", " MEGABLOCKS_LAYER ", " MEGABLOCKS_GRADIENTS);

// The kernels that `cuda_forward` would run under these conditions, or why none. The tensors may be meta tensors.
std::string cuda_choose(const Tensor& x, const RoutingArguments& routing_given, const LayerArguments& layer_given,
                        int64_t major, bool training, bool batch_invariant) {
  constexpr const char* kNames[] = {"none: this GPU has no kernel for such a layer", "stream", "dense", "packed"};
  Admission admit(x);
  const auto [layer, routing] = admit.layer(x, routing_given, layer_given);
  if (admit.refusal()) return std::string("none: ") + admit.refusal();
  return kNames[int(choose(layer, routing, {int(major), training, batch_invariant}))];
}
MEGABLOCKS_HOST_OPERATOR(cuda_choose, "Tensor x, " MEGABLOCKS_ROUTING ", " MEGABLOCKS_LAYER
                                      ", int major, bool training, bool batch_invariant");

void cuda_configure(const std::optional<int64_t>& sm_limit, bool batch_invariant) {
  settings.sm_limit = sm_limit.value_or(INT_MAX);
  settings.batch_invariant = batch_invariant;
}
MEGABLOCKS_HOST_OPERATOR(cuda_configure, "int? sm_limit, bool batch_invariant");

}  // namespace
}  // namespace megablocks
