#include "packed/expanded.h"

#include <algorithm>

#include "common/launch.cuh"
#include "common/scratch.h"
#include "packed/codecs.cuh"

namespace megablocks::expanded {
namespace {

// Of the temporary, unless one expert needs more. Each turn ends in a wave of tiles that leaves SMs idle.
constexpr int64_t kMostBytes = int64_t{512} << 20;
constexpr int kThreads = 256, kInFlight = 4;

template <Format kFormat>
using Codes = std::conditional_t<kFormat == Format::kFp8, uint2, uint32_t>;  // of eight values

template <Format kFormat>
__device__ __forceinline__ uint4 unpack(Codes<kFormat> codes, ScaleType type, uint32_t scale) {
  using Codec = Codec<kFormat>;
  const auto factors = Codec::factors(type, scale, scale);
  uint4 v;
  if constexpr (kFormat == Format::kFp8) {
    const auto pair = [&](int i) { return Codec::pair(codes, 2 * i, 2 * i + 1, factors); };
    v = {pair(0), pair(1), pair(2), pair(3)};
  } else {
    v = from_strided(unpack_strided<Codec>(codes, factors));
  }
  const Pair shortfall = __float2bfloat162_rn(Codec::kShortfall);
  const auto whole = [&](uint32_t pair) { return as_bits(__hmul2(as_pair(pair), shortfall)); };
  return {whole(v.x), whole(v.y), whole(v.z), whole(v.w)};
}

// A row of the grid takes one expert's `vectors`, of which `pitch` make an output. The part is contiguous.
template <Format kFormat>
__global__ void __launch_bounds__(kThreads)
    expand(const Weights::Part part, const Scaling scaling, int first_expert, uint32_t vectors, uint32_t pitch,
           uint4* out) {
  const int expert = first_expert + blockIdx.y;
  const uint32_t first = blockIdx.x * kThreads * kInFlight + threadIdx.x;
  const auto* const all_codes = static_cast<const Codes<kFormat>*>(part.values) + int64_t{expert} * vectors;
  const ScaleType type = Codec<kFormat>::scale_type(scaling);
  Codes<kFormat> codes[kInFlight];
  uint32_t indices[kInFlight], scales[kInFlight];
  wait_for_previous_kernel();
  allow_next_kernel();
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const uint32_t vector = min(first + i * kThreads, vectors - 1);
    codes[i] = __ldcs(all_codes + vector);
    indices[i] = scaling.index(expert, vector / pitch, vector % pitch * 8);
  }
  load_scales(type, part.scales, indices, scales);
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const uint32_t vector = first + i * kThreads;
    if (vector < vectors) out[int64_t{blockIdx.y} * vectors + vector] = unpack<kFormat>(codes[i], type, scales[i]);
  }
}

// Calls `multiply` with the dense product of each turn's experts.
template <class Multiply>
void in_turns(const Product& product, Multiply&& multiply) {
  const Projection& packed = product.weights;
  const int experts = product.groups.experts, pitch = packed.flipped ? packed.outputs : packed.inputs;
  const int64_t size = int64_t{packed.outputs} * packed.inputs, bytes = 2 * size * packed.count;
  const int each = ceil_div(experts, ceil_div(experts, std::max<int64_t>(kMostBytes / bytes, 1)));
  const Scratch dense(each * bytes);

  for (int first = 0; first < experts; first += each) {
    Product turn = product;
    turn.groups.offsets += first, turn.groups.experts = std::min(each, experts - first);
    turn.weights.format = Format::kDense;
    if (packed.bias) turn.weights.bias = static_cast<const bfloat16*>(packed.bias) + int64_t{first} * packed.columns();
    for (int i = 0; i < 2; ++i) {
      turn.weights.parts[i] = {dense.data<bfloat16>() + i % packed.count * each * size, size, pitch};
      Weights::Part& factor = turn.extra.weights.parts[i];
      factor.values = static_cast<bfloat16*>(factor.values) + first * factor.expert_stride;
    }
    const dim3 grid(ceil_div(size / 8, kThreads * kInFlight), turn.groups.experts);
    for (int i = 0; i < packed.count; ++i) {
      visit_packed(packed.format, [&](auto format) {
        launch(expand<format>, {grid, kThreads, 0, product.stream, Start::kEarly}, packed.parts[i], packed.scaling,
               first, size / 8, pitch / 8, static_cast<uint4*>(turn.weights.parts[i].values));
      });
    }
    multiply(turn);
  }
}

}  // namespace

void matmul(const Product& product, const float* row_weights, const Rows& out) {
  in_turns(product, [&](const Product& turn) { gemm::matmul(turn, row_weights, out); });
}

void activated_matmul(const Product& product, const Rows& preact, const Rows& activated) {
  in_turns(product, [&](const Product& turn) { gemm::activated_matmul(turn, preact, activated); });
}

void activation_grad_matmul(const Product& product, const ActivationGradients& gradients) {
  in_turns(product, [&](const Product& turn) { gemm::activation_grad_matmul(turn, gradients); });
}

}  // namespace megablocks::expanded
