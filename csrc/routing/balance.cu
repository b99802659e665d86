// The loss is cut into partial sums by its size alone, and the last block to finish adds them up in order. So it takes
// one launch, and repeats bit for bit.
#include "routing/balance.h"

#include "common/tickets.h"
#include "routing/matrix.cuh"
#include "routing/top_k.cuh"

namespace megablocks {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTokens = 4;  // that a warp reads at a time

struct Loss {
  int64_t tokens;
  int shares;  // of a layer; each gives a partial sum, and a partial count of the real tokens
  float factor;
  unsigned* finished;  // null: there is one block
  Matrix out;
};

// The sum of one term from each warp.
__device__ float block_sum(float term) {
  __shared__ float terms[kWarps];
  __syncthreads();  // the sum before has been read
  if (lane_index() == 0) terms[threadIdx.x / kWarpSize] = term;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (const float each : terms) sum += each;
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads) weigh_scores(const __grid_constant__ Balance balance, const Loss loss) {
  const int partials = balance.layer_count * loss.shares, warp = threadIdx.x / kWarpSize, experts = balance.experts;
  float* const sums = balance.factors + Balance::kMaxLayers;
  float* const reals = sums + Balance::kMaxPartials;
  follow_previous_kernel();
  for (int partial = blockIdx.x; partial < partials; partial += gridDim.x) {
    const int* const counts = balance.layers[partial / loss.shares].counts;
    const T* const scores = static_cast<const T*>(balance.layers[partial / loss.shares].scores);
    const int step = loss.shares * kWarps * kTokens;
    float sum = 0, real = 0;
    for (int64_t first = (partial % loss.shares * kWarps + warp) * kTokens; first < loss.tokens; first += step) {
      unsigned nonzero = 0;  // a bit for each token
#pragma unroll 4
      for (int expert = lane_index(); expert < experts; expert += kWarpSize) {
        const float count = counts[expert];
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          const float score = first + i < loss.tokens ? float(scores[(first + i) * experts + expert]) : 0;
          sum = fmaf(score, count, sum);
          nonzero |= unsigned(score != 0) << i;
        }
      }
      real += __popc(__reduce_or_sync(kFullWarp, nonzero));
    }
    sum = block_sum(warp_sum(sum));
    real = block_sum(real);
    if (threadIdx.x == 0) sums[partial] = sum, reals[partial] = real;
  }

  __threadfence();  // the block's partials are visible before its ticket is
  const bool last = threadIdx.x == 0 && (!loss.finished || atomicInc(loss.finished, gridDim.x - 1) == gridDim.x - 1);
  __threadfence();
  if (!__syncthreads_or(last)) return;
  float total = 0;
  for (int layer = warp; layer < balance.layer_count; layer += kWarps) {
    float sum = 0, real = 0;
#pragma unroll 8
    for (int share = lane_index(); share < loss.shares; share += kWarpSize) {
      sum += __ldcg(sums + layer * loss.shares + share);
      real += __ldcg(reals + layer * loss.shares + share);
    }
    real = fmaxf(warp_sum(real), 1);
    const float factor = loss.factor / (real * real);
    total += warp_sum(sum) * factor;
    if (lane_index() == 0) balance.factors[layer] = factor;
  }
  total = block_sum(total);
  if (threadIdx.x == 0) store_float(loss.out, 0, 0, total);
}

__global__ void weigh_counts(const __grid_constant__ Balance balance, const Matrix grad_loss, const Matrix rows) {
  const int layer = global_thread() / balance.experts, expert = global_thread() % balance.experts;
  follow_previous_kernel();
  if (layer >= balance.layer_count) return;
  const float factor = balance.layers[layer].counts[expert] * balance.factors[layer];
  store_float(rows, layer, expert, factor * load_float<float>(grad_loss, 0, 0));
}

}  // namespace

void balancing_loss(const Balance& balance, Dtype scores_dtype, int64_t tokens, float factor, const Matrix& out,
                    cudaStream_t stream) {
  const int shares = std::clamp<int64_t>(tokens / (kWarps * kTokens), 1, Balance::kMaxPartials / balance.layer_count);
  const Loss loss{tokens, shares, factor, tickets_for(stream), out};
  const unsigned blocks = loss.finished ? balance.layer_count * shares : 1;
  visit<bfloat16, float16, float>(scores_dtype, [&](auto tag) {
    launch(weigh_scores<typename decltype(tag)::type>, {blocks, kThreads, 0, stream, Start::kEarly}, balance, loss);
  });
}

void balancing_gradient(const Balance& balance, const Matrix& grad_loss, const Matrix& rows, cudaStream_t stream) {
  launch(weigh_counts, flat_launch(balance.layer_count * balance.experts, kThreads, stream), balance, grad_loss, rows);
}

}  // namespace megablocks
