#include "experts/passes.h"

#include "common/scratch.h"
#include "fp8/casts.h"
#include "routing/combine.h"
#include "routing/group_offsets.h"

namespace megablocks {
namespace {

Rows rows_of(const RowMap& map, void* data, int columns) { return {data, map.rows, columns, columns}; }

// The tokens as a product's operand: each row reads its own.
Rows gathered(const RowMap& map, void* data, int columns) {
  return {data, map.tokens, columns, columns, map.row_tokens};
}

Groups groups_of(const RowMap& map) { return {map.offsets, map.experts, map.rows}; }

const float* row_weights_of(const RowMap& map) {
  return static_cast<float*>(map.sorted ? map.expert_weights.data : map.row_weights);
}

Scratch new_rows(const RowMap& map, int columns) { return Scratch(int64_t{2} * map.rows * columns); }

void combine_rows(const Pass& pass, void* rows, const Matrix& weights, void* out) {
  const auto& [kernels, layer, map, stream] = pass;
  const int hidden = layer.down.outputs;
  combine({{rows, layer.dtype, hidden, 1}, map.rows, map.slot_rows, 0, weights, nullptr, nullptr,
           {out, layer.dtype, hidden, 1}, map.tokens, hidden, map.top_k},
          stream);
}

// x times the weights and their adapter. The adapter's first factor is applied here, and gives the rows in `thin`.
Product product_of(const Pass& pass, const Rows& x, const Projection& weights, const Adapter& adapter, void* thin) {
  const auto& [kernels, layer, map, stream] = pass;
  Product product{layer.dtype, x, weights, {}, groups_of(map), stream};
  if (adapter.rank()) {
    product.extra = {rows_of(map, thin, adapter.rank()), adapter.b};
    gemm::matmul({layer.dtype, x, {adapter.a}, {}, product.groups, stream}, nullptr, product.extra.rows);
  }
  return product;
}

// Each group's x^T y. Only x may be gathered.
void to_weights(const Pass& pass, const Rows& x, const Rows& y, const gemm::Gradient& out,
                const gemm::GroupSums& sums = {}) {
  gemm::weight_grad_matmul(pass.layer.dtype, x, y, groups_of(pass.map), out, sums, pass.stream);
}

// A bias's gradient is a by-product of a weight's. For frozen weights it takes the thinnest such product, with `y`.
void sum_groups(const Pass& pass, const Rows& x, Rows y, void* sums, const float* row_weights) {
  y.columns = 8;
  const Scratch unused(2 * pass.map.experts * x.columns * y.columns);
  const Weights::Part part{unused.data(), x.columns * y.columns, y.columns};
  to_weights(pass, x, y, {{{part, part}, 1, int(x.columns), int(y.columns)}}, {sums, row_weights, true});
}

}  // namespace

void forward(const Pass& given, void* x, const Kept& kept, void* out) {
  Pass pass = given;
  auto& [kernels, layer, map, stream] = pass;
  const auto& [dtype, up, down, up_adapter, down_adapter, allows_fp8, is_cast] = layer;
  const int hidden = down.outputs, features = down.inputs;
  if (kernels == Kernels::kStream) {
    layer.up = up.in_parts();
    return decode::stream_experts(layer, map, x, Scratch(decode::stream_scratch_bytes(layer, map)).data(), out, stream);
  }

  // The sort's counters, which need their alignment, and then a row map that nobody keeps.
  const int counters = row_map_scratch_ints(map.experts);
  const Scratch ints(4 * (counters + (map.offsets ? 0 : map.experts + 1 + int64_t{map.rows} + map.slots())));
  if (!map.offsets) {
    map.offsets = ints.data<int>() + counters;
    if (!map.sorted) map.row_tokens = map.offsets + map.experts + 1, map.slot_rows = map.row_tokens + map.rows;
  }
  const bool in_fp8 = kernels == Kernels::kFp8;
  const Scratch activated(in_fp8 ? fp8::rows_bytes(map.rows, features) : int64_t{2} * map.rows * features);
  const Scratch thin = new_rows(map, kept.preact ? 0 : std::max(up_adapter.rank(), down_adapter.rank()));
  Rows between = in_fp8 ? fp8::rows_in(activated.data(), map.rows, features) : rows_of(map, activated.data(), features);
  between.shuffled = kernels == Kernels::kPacked && !down_adapter.rank();

  if (map.sorted) group_offsets({map.counts, map.experts, map.rows, map.offsets, out, int64_t{2} * hidden}, stream);
  else row_map(map, ints.data<int>(), counters, stream);
  const Products& products = products_of(kernels);
  products.activated_matmul(
      product_of(pass, gathered(map, x, hidden), up, up_adapter, kept.preact ? kept.up_thin : thin.data()),
      rows_of(map, kept.preact, up.columns()), between);
  const Scratch results = new_rows(map, map.sorted ? 0 : hidden);
  products.matmul(product_of(pass, between, down, down_adapter, kept.preact ? kept.down_thin : thin.data()),
                  map.sorted ? row_weights_of(map) : nullptr, rows_of(map, map.sorted ? out : results.data(), hidden));
  if (!map.sorted) combine_rows(pass, results.data(), map.expert_weights, out);
}

void down_backward(const Pass& pass, void* grad, const Kept& kept, const Matrix& bias_dots,
                   const GradPreact& grad_preact, const Matrix& grad_expert_weights,
                   const ParameterGradients& parameters) {
  const auto& [kernels, layer, map, stream] = pass;
  const auto& [dtype, up, down, up_adapter, adapter, allows_fp8, is_cast] = layer;
  const Products& products = products_of(kernels);
  const int columns = up.columns(), features = down.inputs, partials_in_row = products.partials_in_row(features);
  const Scratch weighted = new_rows(map, features), partials(int64_t{4} * map.rows * partials_in_row);
  const Scratch thin = new_rows(map, adapter.rank());
  const Rows grad_rows = gathered(map, grad, down.outputs), weighted_rows = rows_of(map, weighted.data(), features);
  const float* const row_weights = row_weights_of(map);

  products.activation_grad_matmul(
      product_of(pass, grad_rows, {down.transposed(), nullptr, up.activation}, adapter.transposed(), thin.data()),
      {rows_of(map, kept.preact, columns), row_weights, rows_of(map, grad_preact.rows, columns), weighted_rows,
       partials.data<float>(), grad_preact.cast ? fp8::rows_in(grad_preact.cast, map.rows, columns) : Rows{}});
  if (grad_expert_weights.data) {
    slot_sums({map, {partials.data(), Dtype::kFloat32, partials_in_row, 1}, partials_in_row, bias_dots,
               grad_expert_weights},
              stream);
  }
  if (const int rank = parameters.adapter.rank()) {
    to_weights(pass, weighted_rows, rows_of(map, thin.data(), rank), {parameters.adapter.a.transposed()});
    if (row_weights) {  // each row is a token with one slot
      const Matrix weights{const_cast<float*>(row_weights), Dtype::kFloat32, 1, 1};
      combine({{kept.down_thin, dtype, rank, 1}, 1, nullptr, rank, weights, nullptr, nullptr,
               {thin.data(), dtype, rank, 1}, map.rows, rank, 1},
              stream);
    }
    to_weights(pass, grad_rows, rows_of(map, row_weights ? thin.data() : kept.down_thin, rank), {parameters.adapter.b});
  }
  // Last, here and for up: once a gradient has been added to a buffer, no lack of memory may have the pass run again.
  if (parameters.weights.count) {
    to_weights(pass, grad_rows, weighted_rows, parameters.weights, {parameters.bias, row_weights, true});
  } else if (parameters.bias) {
    sum_groups(pass, grad_rows, weighted_rows, parameters.bias, row_weights);
  }
}

void up_backward_to_tokens(const Pass& pass, const GradPreact& grad_preact, void* grad_thin, void* grad_x) {
  const auto& [kernels, layer, map, stream] = pass;
  const int hidden = layer.up.inputs, columns = layer.up.columns();
  const Rows rows =
      grad_preact.cast ? fp8::rows_in(grad_preact.cast, map.rows, columns) : rows_of(map, grad_preact.rows, columns);
  const Product product = product_of(pass, rows, {layer.up.transposed()}, layer.up_adapter.transposed(), grad_thin);
  if (!grad_x) return;
  const Scratch results = new_rows(map, map.sorted ? 0 : hidden);
  products_of(kernels).matmul(product, nullptr, rows_of(map, map.sorted ? grad_x : results.data(), hidden));
  if (map.sorted) clear_spare_rows(grad_x, map.rows, int64_t{2} * hidden, map.offsets + map.experts, stream);
  else combine_rows(pass, results.data(), {}, grad_x);
}

// The gathered operand must be the first, so a product with the tokens is its gradient's transpose.
void up_backward_to_parameters(const Pass& pass, void* grad_preact, void* grad_thin, void* x, const Kept& kept,
                               const ParameterGradients& parameters) {
  const auto& [kernels, layer, map, stream] = pass;
  const auto& [weights, bias, adapter] = parameters;
  const Rows tokens = gathered(map, x, layer.up.inputs), rows = rows_of(map, grad_preact, layer.up.columns());
  if (const int rank = adapter.rank()) {
    to_weights(pass, tokens, rows_of(map, grad_thin, rank), {adapter.a.transposed()});
    to_weights(pass, rows, rows_of(map, kept.up_thin, rank), {adapter.b});
  }
  if (weights.count) to_weights(pass, tokens, rows, {weights.transposed(), weights.write}, {bias, nullptr, false});
  else if (bias) sum_groups(pass, rows, rows, bias, nullptr);
}

}  // namespace megablocks
