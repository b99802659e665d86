// From a product to the packed GEMM's `Problem`.
#include "common/scratch.h"
#include "common/tensor_map.h"
#include "packed/gather.cuh"
#include "packed/kernel.cuh"
#include "packed/packed.h"

namespace megablocks::packed {
namespace {

// Of the bytes as they are stored.
CUtensorMap map_of(const Weights& weights, int part, int experts) {
  const auto bytes = [&](int64_t values) { return cuuint64_t(values / 8 * bits_of(weights.format)); };
  const Weights stored = weights.flipped ? weights.transposed() : weights;
  const Weights::Part& p = weights.parts[part];
  const cuuint32_t line = weights.flipped ? bytes(kStrip) : 128,
                   lines = weights.flipped ? kStripBytes / line : kStrip / 2;
  return tensor_map(p.values, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                    {bytes(stored.inputs), cuuint64_t(stored.outputs), cuuint64_t(experts)},
                    {bytes(p.pitch), bytes(p.expert_stride)}, {line, lines, 1},
                    line == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                    : line == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                 : CU_TENSOR_MAP_SWIZZLE_32B);
}

CUtensorMap map_of(const Rows& x) {
  if (!x.data) return {};
  const cuuint64_t pitch = 2 * x.pitch;
  return tensor_map(x.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, {cuuint64_t(x.columns), cuuint64_t(x.rows), 1},
                    {pitch, pitch}, {kStep, kChunk, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
}

// The strips of a tile. Narrower tiles are slower, but may waste less of the last round.
int width_for(const Groups& groups, int strips, bool flipped) {
  const int64_t cuts = std::max(std::min<int64_t>(groups.experts, groups.rows), groups.rows / (Tall::kRows - kChunk));
  const auto cost = [&](int width) { return width * ceil_div(cuts * ceil_div(strips, width), sm_budget()); };
  const int tall = 5 * cost(Tall::kStrips - 1) < 4 * cost(Tall::kStrips) ? Tall::kStrips - 1 : Tall::kStrips;
  const bool few_rows = !flipped && groups.rows <= kChunk * groups.experts;
  return few_rows && 4 * cost(Broad::kStrips) <= 5 * cost(tall) ? Broad::kStrips : tall;
}

void multiply(const Product& product, const Weights& weights, bool paired, const Results& results) {
  const auto& [dtype, x, projection, extra, groups, stream] = product;
  const bool shuffle = !weights.flipped && !x.shuffled, copy = shuffle || x.gather;
  const Scratch gathered(copy ? 2 * groups.rows * x.columns : 0);
  const Rows rows = copy ? Rows{gathered.data(), groups.rows, x.columns, x.columns} : x;
  if (copy) {
    const unsigned slices = std::min<int64_t>(ceil_div(x.columns / 8, kGatherChunks), 64);
    const dim3 blocks(ceil_div(groups.rows, kGatherRows), slices);
    launch(gather_rows, {blocks, kGatherThreads, 0, stream, Start::kEarly}, gemm::matrix_of(x), x.gather,
           groups.offsets + groups.experts, gemm::matrix_of(rows), shuffle);
  }

  const int strips = (weights.outputs << paired) / kStrip;
  const Weights::Part& factor = extra.weights.parts[0];
  const bool by_column = extra.weights.column_major;
  const CUtensorMap first = map_of(weights, 0, groups.experts);
  const Problem problem{{first, weights.count > 1 ? map_of(weights, 1, groups.experts) : first},
                        map_of(rows),
                        map_of(extra.rows),
                        weights,
                        paired,
                        strips,
                        width_for(groups, strips, weights.flipped),
                        groups,
                        copy || x.shuffled,
                        static_cast<const bfloat16*>(projection.bias),
                        int(extra.rows.columns),
                        static_cast<const uint16_t*>(factor.values),
                        {factor.expert_stride, by_column ? 1 : factor.pitch, by_column ? factor.pitch : 1}};
  const bool broad = problem.width == Broad::kStrips;
  const unsigned threads = broad ? Broad::kThreads : Tall::kThreads;
  visit_packed(weights.format, [&](auto format) {
    const auto kernel = problem.weights.flipped ? packed_gemm_kernel<format, true, Tall>
                        : broad                 ? packed_gemm_kernel<format, false, Broad>
                                                : packed_gemm_kernel<format, false, Tall>;
    launch(kernel, {unsigned(sm_budget()), threads, sizeof(Shared), product.stream, Start::kEarly}, problem, results);
  });
}

}  // namespace

void matmul(const Product& product, const float* row_weights, const Rows& out) {
  multiply(product, product.weights, false, {true, gemm::matrix_of(out), {}, {}, row_weights});
}

void activated_matmul(const Product& product, const Rows& preact, const Rows& activated) {
  const Projection up = product.weights.in_parts();
  multiply(product, up, up.paired(),
           {false, gemm::matrix_of(activated), gemm::matrix_of(preact), {}, nullptr, nullptr, up.activation,
            activated.shuffled});
}

void activation_grad_matmul(const Product& product, const ActivationGradients& g) {
  multiply(product, product.weights, false,
           {false, gemm::matrix_of(g.weighted), gemm::matrix_of(g.preact), gemm::matrix_of(g.grad_preact),
            g.row_weights, g.partials, product.weights.activation});
}

}  // namespace megablocks::packed
