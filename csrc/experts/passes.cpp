#include "experts/passes.h"

#include "packed/mxfp4_gather.h"
#include "routing/combine.h"
#include "routing/group_offsets.h"

namespace megablocks {
namespace {

Rows rows_of(const RowMap& map, void* data, int columns) { return {data, map.rows, columns, columns}; }

// The tokens as a product's operand: each row reads its own.
Rows gathered(const RowMap& map, void* data, int columns) {
  return {data, map.tokens, columns, columns, map.row_tokens};
}

gemm::Groups groups_of(const RowMap& map) { return {map.offsets, map.experts, map.rows}; }

const float* row_weights_of(const RowMap& map) {
  return static_cast<float*>(map.sorted ? map.expert_weights.data : map.row_weights);
}

Scratch new_rows(const RowMap& map, int columns) { return Scratch(int64_t{2} * map.rows * columns); }

void combine_rows(const Pass& pass, void* rows, const Matrix& weights, void* out) {
  const auto& [layer, map, stream] = pass;
  const int hidden = layer.down.outputs;
  combine({{rows, layer.dtype, hidden, 1}, map.rows, map.slot_rows, 0, weights, nullptr, nullptr,
           {out, layer.dtype, hidden, 1}, map.tokens, hidden, map.top_k},
          stream);
}

}  // namespace

void forward(Kernels kernels, const Pass& given, void* x, void* preact, void* out) {
  Pass pass = given;
  auto& [layer, map, stream] = pass;
  layer.up = layer.up.in_parts();
  const auto& [dtype, up, down] = layer;
  const int hidden = down.outputs, features = down.inputs;
  if (kernels == Kernels::kStream) {
    return decode::stream_experts(layer, map, x, Scratch(decode::stream_scratch_bytes(layer, map)).data(), out, stream);
  }

  // The sort's counters, which need their alignment, and then a row map that nobody keeps.
  const int counters = row_map_scratch_ints(map.experts);
  const Scratch ints(4 * (counters + (map.offsets ? 0 : map.experts + 1 + int64_t{map.rows} + map.slots())));
  if (!map.offsets) {
    map.offsets = ints.data<int>() + counters;
    if (!map.sorted) map.row_tokens = map.offsets + map.experts + 1, map.slot_rows = map.row_tokens + map.rows;
  }
  const Scratch activated = new_rows(map, features), results = new_rows(map, map.sorted ? 0 : hidden);

  if (kernels == Kernels::kPacked) {
    packed::row_map_and_gather(map, ints.data<int>(), counters, x, results.data(), hidden, stream);
    packed::mxfp4_rows(results.data(), groups_of(map), up, down, activated.data(), stream);
  } else {
    if (map.sorted) group_offsets({map.counts, map.experts, map.rows, map.offsets, out, int64_t{2} * hidden}, stream);
    else row_map(map, ints.data<int>(), counters, stream);
    const Rows between = rows_of(map, activated.data(), features);
    gemm::activated_matmul(dtype, gathered(map, x, hidden), up, groups_of(map), rows_of(map, preact, up.columns()),
                           between, stream);
    gemm::matmul(dtype, between, down, down.bias, map.sorted ? row_weights_of(map) : nullptr, groups_of(map),
                 rows_of(map, map.sorted ? out : results.data(), hidden), stream);
  }
  if (!map.sorted) combine_rows(pass, results.data(), map.expert_weights, out);
}

void down_backward(const Pass& pass, void* grad, void* preact, const Matrix& bias_dots, void* grad_preact,
                   const Matrix& grad_expert_weights, const ParameterGradients& parameters) {
  const auto& [layer, map, stream] = pass;
  const auto& [dtype, up, down] = layer;
  const int columns = up.columns(), features = down.inputs, partials_in_row = gemm::partials_in_row(features);
  const Scratch weighted = new_rows(map, features), partials(int64_t{4} * map.rows * partials_in_row);
  const Rows grad_rows = gathered(map, grad, down.outputs), weighted_rows = rows_of(map, weighted.data(), features);

  gemm::activation_grad_matmul(dtype, grad_rows, down.transposed(), groups_of(map), up.activation,
                               rows_of(map, preact, columns), row_weights_of(map), rows_of(map, grad_preact, columns),
                               weighted_rows, partials.data<float>(), stream);
  if (grad_expert_weights.data) {
    slot_sums({map, {partials.data(), Dtype::kFloat32, partials_in_row, 1}, partials_in_row, bias_dots,
               grad_expert_weights},
              stream);
  }
  if (parameters.weights.count) {
    gemm::weight_grad_matmul(dtype, grad_rows, weighted_rows, groups_of(map), parameters.weights,
                             {parameters.bias, row_weights_of(map), true}, stream);
  }
}

void up_backward_to_tokens(const Pass& pass, void* grad_preact, void* grad_x) {
  const auto& [layer, map, stream] = pass;
  const int hidden = layer.up.inputs;
  const Scratch results = new_rows(map, map.sorted ? 0 : hidden);
  gemm::matmul(layer.dtype, rows_of(map, grad_preact, layer.up.columns()), layer.up.transposed(), nullptr, nullptr,
               groups_of(map), rows_of(map, map.sorted ? grad_x : results.data(), hidden), stream);
  if (map.sorted) clear_spare_rows(grad_x, map.rows, int64_t{2} * hidden, map.offsets + map.experts, stream);
  else combine_rows(pass, results.data(), {}, grad_x);
}

// The gathered operand must be the first, so the product is the gradient's transpose.
void up_backward_to_parameters(const Pass& pass, void* grad_preact, void* x, const ParameterGradients& parameters) {
  const auto& [layer, map, stream] = pass;
  const gemm::Gradient& weights = parameters.weights;
  gemm::weight_grad_matmul(layer.dtype, gathered(map, x, layer.up.inputs),
                           rows_of(map, grad_preact, layer.up.columns()), groups_of(map),
                           {weights.transposed(), weights.write}, {parameters.bias, nullptr, false}, stream);
}

}  // namespace megablocks
