// A whole layer: one operator for forward and two for backward. They allocate for themselves, which is quicker.
//
// Each first returns whether it ran. One that declines has changed none of its arguments. It also declines when memory
// runs out, since only Python can raise torch's own error for that.
#include "binding/admission.h"
#include "binding/operator.h"
#include "common/scratch.h"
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
  "bool rows, bool routing, bool gate_weight, bool weight, bool bias, bool adapter, Tensor!? gate_into, Tensor!? into"
using Wanted = std::tuple<bool, bool, bool, bool, bool, bool, Maybe, Maybe>;
// In that order, after whether the pass ran. The adapter has two.
using Gradients = std::tuple<bool, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe>;

RowMap map_of(const Routing& routing, const RowMapTensors& tensors, const Maybe& group_sizes = std::nullopt) {
  const auto& [offsets, row_tokens, row_weights, slot_rows] = tensors;
  return {routing, data_or_null<int>(offsets), data_or_null<int>(row_tokens), data_or_null<float>(row_weights),
          data_or_null<int>(slot_rows), data_or_null<int>(group_sizes)};
}

bool lacks_casts(const Weights& weights) { return weights.format == Format::kDense && !weights.parts[0].casts; }

// Each part's lie after those of the part before.
void use_casts(const Tensor& casts, Weights& weights) {
  for (int i = 0; i < 2; ++i) weights.parts[i].casts = casts.data<uint8_t>() + casts.numel() / 2 * (i % weights.count);
}

Tensor new_casts(const Tensor& like, Weights& weights, int experts) {
  const int64_t bytes = fp8::Casts::bytes(experts, weights.outputs, weights.inputs);
  Tensor casts = like.new_empty({weights.count * bytes}, Dtype::kUInt8);
  use_casts(casts, weights);
  for (int i = 0; i < weights.count; ++i) {
    const auto part = fp8::Casts::in(weights.parts[i].casts, experts, weights.outputs, weights.inputs);
    fp8::cast_weights(weights, i, experts, part, like.stream());
  }
  return casts;
}

// The result, unless `out` takes it. For training also each group's size if asked, what is `Kept`, and the row map.
std::tuple<bool, Maybe, Maybe, Maybe, TensorPair, RowMapTensors> cuda_forward(const Tensor& x,
                                                                              const RoutingArguments& routing_given,
                                                                              const LayerArguments& layer_given,
                                                                              bool training, bool count,
                                                                              const Maybe& out) try {
  Admission admit(x);
  auto [layer, routing] = admit.layer(x, routing_given, layer_given);
  if (admit.refusal() || (routing.sorted && !routing.counts.data)) return {};
  const Kernels kernels = choose(layer, routing, {current_device().major, training, settings.batch_invariant});
  if (kernels == Kernels::kNone) return {};

  Maybe result, group_sizes, preact, up_thin, down_thin;
  RowMapTensors map;
  if (!out) result = x.new_like();
  if (training) {
    auto& [offsets, row_tokens, row_weights, slot_rows] = map;
    const int rows = routing.rows, experts = routing.experts;
    const auto keep = [&](Weights& weights, const Adapter& adapter) -> Maybe {
      if (adapter.rank()) return x.new_empty({rows, adapter.rank()});
      if (kernels == Kernels::kFp8 && lacks_casts(weights)) return new_casts(x, weights, experts);
      return {};
    };
    preact = x.new_empty({rows, layer.up.columns()});
    up_thin = keep(layer.up, layer.up_adapter), down_thin = keep(layer.down, layer.down_adapter);
    offsets = x.new_empty({experts + 1}, Dtype::kInt32);
    if (!routing.sorted) {
      row_tokens = x.new_empty({rows}, Dtype::kInt32);
      row_weights = x.new_empty({rows}, Dtype::kFloat32);
      slot_rows = x.new_empty({routing.tokens, routing.top_k}, Dtype::kInt32);
      if (count) group_sizes = x.new_empty({experts}, Dtype::kInt32);
    }
  }
  forward({kernels, layer, map_of(routing, map, group_sizes), x.stream()}, x.data(),
          {data_or_null(preact), data_or_null(up_thin), data_or_null(down_thin)}, data_or_null(out ? out : result));
  return {true, std::move(result), std::move(group_sizes), std::move(preact),
          TensorPair{std::move(up_thin), std::move(down_thin)}, std::move(map)};
} catch (const std::bad_alloc&) {
  return {};
}
MEGABLOCKS_OPERATOR(cuda_forward,
                    "Tensor x, " MEGABLOCKS_ROUTING ", " MEGABLOCKS_LAYER ", bool training, bool count, Tensor!? out");

// `cuda_forward` for a decoding step, to which ten more arguments and nine more results would add a sixth of host time.
Maybe cuda_infer(const Tensor& x, TensorPair choices, ParameterArguments parameters, int64_t format,
                 const ActivationArguments& activation) {
  auto& [expert_ids, expert_weights] = choices;
  const RoutingArguments routing{std::move(expert_ids), std::move(expert_weights), std::nullopt, std::nullopt};
  const LayerArguments layer{std::move(parameters), TensorPair{}, TensorPair{}, format, false, activation};
  return std::get<1>(cuda_forward(x, routing, layer, false, false, std::nullopt));
}
MEGABLOCKS_OPERATOR(cuda_infer, "Tensor x, Tensor? expert_ids, Tensor? expert_weights, " MEGABLOCKS_PARAMETERS
                                ", int format, " MEGABLOCKS_ACTIVATION);

// What the two backward operators share: their pass, and the places for one projection's gradients.
class Backward {
 public:
  // `tokens` is x or its gradient, and `rows` the pre-activation or its gradient.
  Backward(const Tensor& tokens, const Tensor& rows, const Maybe& thin, const RoutingArguments& routing_given,
           const RowMapTensors& map, const LayerArguments& layer_given, const Wanted& wanted, bool is_up)
      : admit_(tokens), tokens_(tokens) {
    const auto& [want_rows, want_routing, want_gate, want_weight, want_bias, want_adapter, gate_into, into] = wanted;
    auto [layer, routing] = admit_.layer(tokens, routing_given, layer_given);
    projection_ = is_up ? layer.up : layer.down;
    if (want_adapter) adapter_ = is_up ? layer.up_adapter : layer.down_adapter;
    weights_ = want_gate || want_weight, bias_ = want_bias;
    admit_.expect(rows.is_contiguous() && rows.is_aligned(16), "the pre-activation is not dense");
    admit_.expect(!thin || (thin->is_contiguous() && thin->is_aligned(16)), "the thin rows are not dense");
    admit_.expect(projection_.count < 2 || bool(gate_into) == bool(into), "gate and up are one product");
    if (into) buffer_ = gate_into ? admit_.buffer(*gate_into, into) : admit_.buffer(*into, std::nullopt);
    if (admit_.refusal()) return;

    pass = {choose(layer, routing, {current_device().major, true, settings.batch_invariant}), layer,
            map_of(routing, map), tokens.stream()};
    std::get<0>(results) = pass.kernels != Kernels::kNone;
    if (thin && pass.kernels == Kernels::kFp8) use_casts(*thin, is_up ? pass.layer.up : pass.layer.down);
  }

  bool runs() const { return std::get<0>(results); }

  ParameterGradients allocate() {
    auto& [ran, grad_rows, grad_routing, grad_gate, grad_weight, grad_bias, grad_a, grad_b] = results;
    if (bias_) grad_bias = tokens_.new_empty({pass.map.experts, projection_.columns()});
    ParameterGradients gradients{buffer_, data_or_null(grad_bias)};
    if (adapter_.rank()) {
      grad_a = new_gradient(adapter_.a), grad_b = new_gradient(adapter_.b);
      gradients.adapter = {admit_.weights(*grad_a, {}), admit_.weights(*grad_b, {})};
    }
    if (weights_ && !buffer_.count) {
      grad_weight = new_gradient(projection_);
      if (projection_.count == 2) grad_gate = new_gradient(projection_);
      gradients.weights = {grad_gate ? admit_.weights(*grad_gate, grad_weight) : admit_.weights(*grad_weight, {})};
    }
    return gradients;
  }

  Pass pass{};
  Gradients results;

 private:
  // Of one part. It is dense, and in its weight's order of dimensions, so that autograd adopts it without a copy.
  Tensor new_gradient(const Weights& w) const {
    const int64_t size = int64_t{w.outputs} * w.inputs;
    return tokens_.new_strided({pass.map.experts, w.outputs, w.inputs},
                               {size, w.column_major ? 1 : w.inputs, w.column_major ? w.outputs : 1}, admit_.dtype());
  }

  Admission admit_;
  const Tensor& tokens_;
  Projection projection_;
  Adapter adapter_{};
  gemm::Gradient buffer_{};
  bool weights_, bias_;
};

// After the gradients, the FP8 cast of the first, if the kernels made one.
std::tuple<Gradients, Maybe> cuda_down_backward(const Tensor& grad, const Tensor& preact, const Maybe& thin,
                                                const RoutingArguments& routing, const RowMapTensors& map,
                                                const LayerArguments& layer, const Wanted& wanted,
                                                const Maybe& bias_dots) try {
  Backward backward(grad, preact, thin, routing, map, layer, wanted, false);
  if (!backward.runs()) return {};
  Maybe &grad_preact = std::get<1>(backward.results), &grad_routing = std::get<2>(backward.results), cast;
  grad_preact = preact.new_like();
  if (backward.pass.kernels == Kernels::kFp8)
    cast = preact.new_empty({fp8::rows_bytes(preact.size(0), preact.size(1))}, Dtype::kUInt8);
  if (std::get<1>(wanted)) grad_routing = std::get<1>(routing)->new_like();
  const auto matrix = [](const Maybe& tensor, int64_t row_stride) {
    return tensor ? Matrix{tensor->data(), tensor->dtype(), row_stride, 1} : Matrix{};
  };
  down_backward(backward.pass, grad.data(), {preact.data(), nullptr, data_or_null(thin)},
                matrix(bias_dots, backward.pass.map.experts), {grad_preact->data(), data_or_null(cast)},
                matrix(grad_routing, 1), backward.allocate());
  return {std::move(backward.results), std::move(cast)};
} catch (const std::bad_alloc&) {
  return {};
}
MEGABLOCKS_OPERATOR(cuda_down_backward,
                    "Tensor grad, Tensor preact, Tensor? thin, " MEGABLOCKS_ROUTING ", " MEGABLOCKS_ROW_MAP
                    ", " MEGABLOCKS_LAYER ", " MEGABLOCKS_GRADIENTS ", Tensor? bias_dots");

Gradients cuda_up_backward(const Tensor& grad_preact, const Tensor& x, const Maybe& thin,
                           const RoutingArguments& routing, const RowMapTensors& map, const LayerArguments& layer,
                           const Wanted& wanted, const Maybe& cast) try {
  Backward backward(x, grad_preact, thin, routing, map, layer, wanted, true);
  if (!backward.runs()) return {};
  const Pass& pass = backward.pass;
  const Scratch grad_thin(int64_t{2} * pass.map.rows * pass.layer.up_adapter.rank());
  Maybe& grad_x = std::get<1>(backward.results);
  if (std::get<0>(wanted)) grad_x = x.new_like();
  up_backward_to_tokens(pass, {grad_preact.data(), pass.kernels == Kernels::kFp8 ? data_or_null(cast) : nullptr},
                        grad_thin.data(), data_or_null(grad_x));
  up_backward_to_parameters(pass, grad_preact.data(), grad_thin.data(), x.data(), {nullptr, data_or_null(thin)},
                            backward.allocate());
  return std::move(backward.results);
} catch (const std::bad_alloc&) {
  return {};
}
MEGABLOCKS_OPERATOR(cuda_up_backward,
                    "Tensor grad_preact, Tensor x, Tensor? thin, " MEGABLOCKS_ROUTING ", " MEGABLOCKS_ROW_MAP
                    ", " MEGABLOCKS_LAYER ", " MEGABLOCKS_GRADIENTS ", Tensor? cast");

// The kernels that `cuda_forward` would run under these conditions, or why none. The tensors may be meta tensors.
std::string cuda_choose(const Tensor& x, const RoutingArguments& routing_given, const LayerArguments& layer_given,
                        int64_t major, bool training, bool batch_invariant) {
  constexpr const char* kNames[] = {"none: this GPU has no kernel for such a layer", "stream", "dense", "packed",
                                    "fp8", "expanded"};
  Admission admit(x);
  const auto [layer, routing] = admit.layer(x, routing_given, layer_given);
  if (admit.refusal()) return std::string("none: ") + admit.refusal();
  return kNames[int(choose(layer, routing, {int(major), training, batch_invariant}))];
}
MEGABLOCKS_HOST_OPERATOR(cuda_choose, "Tensor x, " MEGABLOCKS_ROUTING ", " MEGABLOCKS_LAYER
                                      ", int major, bool training, bool batch_invariant");

// The casts of backend/casts.py, or nothing.
Maybe cuda_cast_fp8(const Tensor& weight) try {
  Admission admit(weight);
  Weights weights = admit.weights(weight, std::nullopt);
  const bool suits = admit.dtype() == Dtype::kBFloat16 && (weights.outputs | weights.inputs) % 16 == 0;
  if (admit.refusal() || !suits || weight.size(0) > 1 << 15 || current_device().major != 9) return {};
  return new_casts(weight, weights, weight.size(0));
} catch (const std::bad_alloc&) {
  return {};
}
MEGABLOCKS_OPERATOR(cuda_cast_fp8, "Tensor weight");

void cuda_configure(const std::optional<int64_t>& sm_limit, bool batch_invariant) {
  settings.sm_limit = sm_limit.value_or(INT_MAX);
  settings.batch_invariant = batch_invariant;
}
MEGABLOCKS_HOST_OPERATOR(cuda_configure, "int? sm_limit, bool batch_invariant");

}  // namespace
}  // namespace megablocks
