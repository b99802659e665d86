// The loss is cut into partial sums by its size alone, and the last block to finish adds them up in order. So it takes
// one launch, and repeats bit for bit.
#include "routing/balance.h"

#include <cub/block/block_reduce.cuh>

#include "common/tickets.h"
#include "routing/matrix.cuh"

namespace megablocks {
namespace {

constexpr int kThreads = 256;
constexpr int kPacks = 4;  // that a thread should have, at least

struct Loss {
  int64_t scores;  // in a layer
  int shares;      // of a layer; each gives a partial
  float* partials;
  unsigned* finished;  // null: there is one block
  Matrix out;
};

__device__ float block_sum(float term) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __syncthreads();  // the sum before has been read
  return Reduce(storage).Sum(term);
}

// A pack never spans two tokens.
template <class T, int kPackSize>
__global__ void __launch_bounds__(kThreads) weigh_scores(const __grid_constant__ Balance balance, const Loss loss) {
  const int partials = balance.layer_count * loss.shares;
  follow_previous_kernel();
  for (int partial = blockIdx.x; partial < partials; partial += gridDim.x) {
    const auto [counts, scores] = balance.layers[partial / loss.shares];
    const int first = (partial % loss.shares * kThreads + threadIdx.x) * kPackSize;
    const int step = loss.shares * kThreads * kPackSize, turn = step % balance.experts;
    int expert = first % balance.experts;
    float sum = 0.f;
#pragma unroll kPacks
    for (int64_t i = first; i < loss.scores; i += step) {
      LoadedPack<T, kPackSize> pack;
      pack.load(static_cast<const T*>(scores) + i);
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) sum = fmaf(pack[j], counts[expert + j], sum);
      if ((expert += turn) >= balance.experts) expert -= balance.experts;
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) loss.partials[partial] = sum;
  }

  __threadfence();  // the block's partials are visible before its ticket is
  const bool last = threadIdx.x == 0 && (!loss.finished || atomicInc(loss.finished, gridDim.x - 1) == gridDim.x - 1);
  __threadfence();
  if (!__syncthreads_or(last)) return;
  float sum = 0.f;
  for (int partial = threadIdx.x; partial < partials; partial += kThreads) sum += __ldcg(loss.partials + partial);
  sum = block_sum(sum);
  if (threadIdx.x == 0) store_float(loss.out, 0, 0, sum * balance.factor);
}

__global__ void weigh_counts(const __grid_constant__ Balance balance, const Matrix grad_loss, const Matrix rows) {
  const int layer = global_thread() / balance.experts, expert = global_thread() % balance.experts;
  follow_previous_kernel();
  if (layer >= balance.layer_count) return;
  const float factor = balance.layers[layer].counts[expert] * balance.factor;
  store_float(rows, layer, expert, factor * load_float<float>(grad_loss, 0, 0));
}

}  // namespace

void balancing_loss(const Balance& balance, Dtype scores_dtype, int64_t tokens, float* partials, const Matrix& out,
                    cudaStream_t stream) {
  visit<bfloat16, float16, float>(scores_dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    constexpr int kPackSize = 16 / sizeof(T);
    const bool packed = balance.experts % kPackSize == 0;
    const int64_t scores = tokens * balance.experts;
    const int shares = std::clamp<int64_t>(scores / (kThreads * kPacks * (packed ? kPackSize : 1)), 1,
                                           Balance::kMaxPartials / balance.layer_count);
    const Loss loss{scores, shares, partials, tickets_for(stream), out};
    const unsigned blocks = loss.finished ? balance.layer_count * shares : 1;
    launch(packed ? weigh_scores<T, kPackSize> : weigh_scores<T, 1>, {blocks, kThreads, 0, stream, Start::kEarly},
           balance, loss);
  });
}

void balancing_gradient(const Balance& balance, const Matrix& grad_loss, const Matrix& rows, cudaStream_t stream) {
  launch(weigh_counts, flat_launch(balance.layer_count * balance.experts, kThreads, stream), balance, grad_loss, rows);
}

}  // namespace megablocks
