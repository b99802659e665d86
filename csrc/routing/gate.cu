// A warp routes one token, in registers. Expert `i * 32 + lane` is item i of its lane, and lane k has choice k.
#include "routing/gate.h"

#include "routing/matrix.cuh"
#include "routing/top_k.cuh"

namespace megablocks {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxItems = 32;
constexpr int kCountingBlocks = 8;  // for each SM. Every block ends in E atomic additions to the same few lines
constexpr float kNormEpsilon = 1e-20f;

__device__ float warp_max(float x) { return from_key(__reduce_max_sync(kFullWarp, to_key(x))); }

__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

template <int kItems>
__device__ void load_row(const Matrix& matrix, int64_t row, int columns, float padding, float (&values)[kItems]) {
  with_floats(matrix, [&](auto typed) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = float(typed(row, min(item_index(i), columns - 1)));
  });
#pragma unroll
  for (int i = 0; i < kItems; ++i) values[i] = item_index(i) < columns ? values[i] : padding;
}

// The row must be dense. `values` become what was stored, after rounding.
template <int kItems>
__device__ void store_row(const Matrix& matrix, int64_t row, int columns, float (&values)[kItems]) {
  with_floats(matrix, [&](auto typed) {
    auto* const first = &typed(row, 0);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const typename decltype(typed)::Element rounded(values[i]);
      if (item_index(i) < columns) first[item_index(i)] = rounded;
      values[i] = float(rounded);
    }
  });
}

// One token's logits and scores.
template <int kItems>
struct Scores {
  float logits[kItems], values[kItems];

  __device__ Scores(const Logits& source, int64_t token, Scoring scoring) {
    load_row(source.matrix, token, source.experts, -INFINITY, logits);
    switch (scoring) {
      case Scoring::kSoftmax: softmax(); break;
      case Scoring::kSigmoid: each([](float x) { return sigmoid(x); }); break;
      case Scoring::kSqrtSoftplus: each([](float x) { return sqrtf(x > 20 ? x : log1pf(expf(x))); }); break;
      default: each([](float x) { return x; });
    }
  }

  template <class Function>
  __device__ void each(Function function) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = function(logits[i]);
  }

  __device__ void softmax() {
    float largest = logits[0], total = 0;
#pragma unroll
    for (const float logit : logits) largest = fmaxf(largest, logit);
    largest = warp_max(largest);
#pragma unroll
    for (int i = 0; i < kItems; ++i) total += values[i] = expf(logits[i] - largest);
    const float factor = 1 / warp_sum(total);
#pragma unroll
    for (float& value : values) value *= factor;
  }

  // The score of each lane's `expert`; zero where that is -1.
  __device__ float of(int expert) const {
    float found = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const float value = __shfl_sync(kFullWarp, values[i], expert);
      if (expert >= 0 && expert / kWarpSize == i) found = value;
    }
    return found;
  }
};

// The p-norm of the first `count` lanes' scores, and its derivative in this lane's.
struct Norm {
  float value, slope = 1;

  __device__ Norm(float score, int count, float p) {
    if (p == 1) {
      value = warp_sum(score) + kNormEpsilon;
      return;
    }
    const float largest = warp_max(score);  // powers are taken relative to it, so that none underflows
    const float ratio = lane_index() >= count ? 0 : largest == 0 ? 1 : score / largest;
    const float total = warp_sum(powf(ratio, p)), root = powf(total, 1 / p);
    value = largest * root + kNormEpsilon;
    slope = ratio == 0 ? 0 : powf(ratio, p - 1) * root / total;
  }
};

// Removes the keys outside the best groups. Lane g < top_groups gets the g-th best group.
template <int kItems>
__device__ int keep_top_groups(Key (&keys)[kItems], int experts, const Selection& selection) {
  __shared__ Key staged[kWarps][kItems * kWarpSize];
  Key* const row = staged[threadIdx.x / kWarpSize];
  __syncwarp();  // the warp's previous token has been read
#pragma unroll
  for (int i = 0; i < kItems; ++i) row[item_index(i)] = keys[i];
  __syncwarp();

  const int size = experts / selection.groups, group = lane_index();
  Key worth[1] = {kNoKey};
  if (group < selection.groups) {
    Key first = kNoKey, second = kNoKey;
    for (int step = 0, j = group % size; step < size; ++step) {  // lanes start apart, in different banks
      const Key key = row[group * size + j];
      second = max(second, min(first, key));
      first = max(first, key);
      j = j + 1 < size ? j + 1 : 0;
    }
    worth[0] = selection.group_top_k == 1 ? first : to_key(from_key(first) + from_key(second));
  }
  const int chosen = take_top(worth, selection.top_groups);
  const unsigned dropped = __ballot_sync(kFullWarp, worth[0] != kNoKey);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (item_index(i) < experts && dropped >> (item_index(i) / size) & 1) keys[i] = kNoKey;
  }
  return chosen;
}

// Writes a token's results, and returns this lane's expert or -1.
template <int kItems>
__device__ __forceinline__ int route_token(const GateForward& problem, int64_t token) {
  const Selection& selection = problem.selection;
  const int experts = problem.logits.experts, top_k = selection.top_k, k = lane_index();

  const bool padding = problem.mask && !problem.mask[token];
  float bias[kItems] = {};
  if (problem.bias.data) load_row(problem.bias, 0, experts, 0, bias);
  const Scores<kItems> scores(problem.logits, token, problem.weighting.scoring);
  float rounded[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) rounded[i] = padding ? 0 : scores.values[i];
  if (problem.scores.data) store_row(problem.scores, token, experts, rounded);

  Key keys[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const float value = selection.rank_by == RankBy::kLogits   ? scores.logits[i]
                        : selection.rank_by == RankBy::kScores ? scores.values[i]
                                                               : rounded[i];
    keys[i] = item_index(i) < experts ? to_key(value + bias[i]) : kNoKey;
  }
  if (selection.top_groups < selection.groups || problem.group_ids) {
    const int group = keep_top_groups(keys, experts, selection);
    if (problem.group_ids && k < selection.top_groups) problem.group_ids[token * selection.top_groups + k] = group;
  }
  int expert = take_top(keys, top_k);
  if (problem.fixed_mask.data && k < top_k && TypedMatrix<uint8_t>(problem.fixed_mask)(0, token)) {
    const int64_t fixed = load_integer(problem.fixed_ids, token, k);
    expert = 0 <= fixed && fixed < experts ? fixed : -1;
  }
  if (padding) expert = -1;
  if (k < top_k) problem.ids[token * top_k + k] = expert;

  if (!problem.weights.data) return expert;
  float weight = scores.of(expert);
  if (problem.weighting.norm != 0) weight /= Norm(weight, top_k, problem.weighting.norm).value;
  if (k < top_k) store_float(problem.weights, token, k, weight * problem.weighting.scale);
  return expert;
}

// A block stays within one of the `sequences`, which have `length` tokens each and equally many blocks.
template <int kItems>
__global__ void __launch_bounds__(kThreads)
    choose_experts(const __grid_constant__ GateForward problem, unsigned sequences, int64_t length) {
  __shared__ int slots[kItems * kWarpSize];
  const Counts& counts = problem.counts;
  const int experts = problem.logits.experts;
  if (counts.rows) {
    for (int expert = threadIdx.x; expert < experts; expert += kThreads) slots[expert] = 0;
    __syncthreads();
  }
  follow_previous_kernel();
  const int64_t sequence = blockIdx.x % sequences, step = int64_t{gridDim.x / sequences} * kWarps;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x / sequences} * kWarps + threadIdx.x / kWarpSize; i < length; i += step) {
    const int64_t token = counts.interleaved ? i * sequences + sequence : sequence * length + i;
    const int expert = route_token<kItems>(problem, token);
    if (counts.rows && expert >= 0) atomicAdd(slots + expert, 1);
  }
  if (!counts.rows) return;
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    if (slots[expert] == 0) continue;
    atomicAdd(counts.rows + expert, slots[expert]);
    if (counts.sequences) atomicAdd(counts.rows + (1 + sequence) * experts + expert, slots[expert]);
  }
}

// Adds each expert's share of a row of counts, times `weight`, to `pulls`. Returns the row's sum.
template <int kItems>
__device__ float add_shares(const int* row, int experts, float weight, float (&pulls)[kItems]) {
  float counts[kItems], total = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) total += counts[i] = item_index(i) < experts ? row[item_index(i)] : 0;
  total = warp_sum(total);
  const float factor = weight / total;
#pragma unroll
  for (int i = 0; i < kItems; ++i) pulls[i] += counts[i] * factor;
  return total;
}

// Adds the balancing losses' gradient in a token's scores. Returns one over the number of real tokens.
template <int kItems>
__device__ float add_balancing(const GateBackward& problem, int64_t token, const float (&scores)[kItems],
                               float (&grads)[kItems]) {
  const Counts& counts = problem.counts;
  const int experts = problem.logits.experts;
  float pulls[kItems] = {};
  const float per_token = problem.top_k / add_shares(counts.rows, experts, problem.losses.batch, pulls);
  if (counts.sequences) {
    const int64_t length = problem.logits.tokens / counts.sequences;
    const int64_t sequence = counts.interleaved ? token % counts.sequences : token / length;
    add_shares(counts.rows + (1 + sequence) * experts, experts, problem.losses.sequence, pulls);
  }
  float total = 0, mean = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) total += scores[i], mean += pulls[i] * scores[i];
  total = warp_sum(total) + kNormEpsilon;
  mean = warp_sum(mean) / total;
  const float factor = experts * per_token / total;
#pragma unroll
  for (int i = 0; i < kItems; ++i) grads[i] += (pulls[i] - mean) * factor;
  return per_token;
}

// Adds the gradient of `weight * logsumexp(logits)^2`.
template <int kItems>
__device__ void add_z_loss(const float (&logits)[kItems], float weight, float (&grads)[kItems]) {
  float powers[kItems], largest = logits[0], total = 0;
#pragma unroll
  for (const float logit : logits) largest = fmaxf(largest, logit);
  largest = warp_max(largest);
#pragma unroll
  for (int i = 0; i < kItems; ++i) total += powers[i] = expf(logits[i] - largest);
  total = warp_sum(total);
  const float factor = 2 * weight * (largest + logf(total)) / total;
#pragma unroll
  for (int i = 0; i < kItems; ++i) grads[i] += powers[i] * factor;
}

template <int kItems>
__global__ void __launch_bounds__(kThreads) differentiate_choice(const __grid_constant__ GateBackward problem) {
  follow_previous_kernel();
  const int64_t token = global_thread() / kWarpSize;
  if (token >= problem.logits.tokens) return;
  const Weighting& weighting = problem.weighting;
  const int experts = problem.logits.experts, top_k = problem.grad_weights.data ? problem.top_k : 0, k = lane_index();

  const bool padding = problem.ids[token * problem.top_k] < 0;
  const int expert = k < top_k ? problem.ids[token * top_k + k] : -1;
  float grad = k < top_k ? load_float<float>(problem.grad_weights, token, k) * weighting.scale : 0;
  float grads[kItems] = {};  // of the scores, then of the logits
  if (problem.grad_scores.data) load_row(problem.grad_scores, token, experts, 0, grads);
  const Scores<kItems> scores(problem.logits, token, weighting.scoring);

  if (weighting.norm != 0) {
    const float score = scores.of(expert);
    const Norm norm(score, top_k, weighting.norm);
    grad = (grad - norm.slope * warp_sum(grad * (score / norm.value))) / norm.value;
  }
  for (int choice = 0; choice < top_k; ++choice) {
    const int target = __shfl_sync(kFullWarp, expert, choice);
    const float term = __shfl_sync(kFullWarp, grad, choice);
#pragma unroll
    for (int i = 0; i < kItems; ++i) grads[i] += item_index(i) == target ? term : 0;
  }
  const float per_token = problem.counts.rows ? add_balancing(problem, token, scores.values, grads) : 0;

  if (weighting.scoring == Scoring::kSoftmax) {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) dot += grads[i] * scores.values[i];
    dot = warp_sum(dot);
#pragma unroll
    for (int i = 0; i < kItems; ++i) grads[i] = scores.values[i] * (grads[i] - dot);
  } else {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const float logit = scores.logits[i], score = scores.values[i];
      if (weighting.scoring == Scoring::kSigmoid) grads[i] *= score * sigmoid(-logit);
      if (weighting.scoring == Scoring::kSqrtSoftplus) grads[i] *= score == 0 ? 0 : sigmoid(logit) / (2 * score);
    }
  }
  if (problem.counts.rows && problem.losses.z != 0) add_z_loss(scores.logits, problem.losses.z * per_token, grads);
#pragma unroll
  for (float& each : grads) each = padding ? 0 : each;
  store_row(problem.grad_logits, token, experts, grads);
}

// Calls `body` with the least power of two of items that holds `experts`, as a constant.
template <int kItems = 1, class Body>
void with_items(int experts, Body body) {
  if (experts <= kItems * kWarpSize) body(std::integral_constant<int, kItems>{});
  else if constexpr (kItems < kMaxItems) with_items<2 * kItems>(experts, body);
  else require(false, "gate: expected at most 1024 experts");
}

}  // namespace

void gate(const GateForward& problem, cudaStream_t stream) {
  require(problem.selection.top_k <= kWarpSize && problem.selection.groups <= kWarpSize,
          "gate: expected at most 32 choices and 32 groups");
  const int sequences = std::max(problem.counts.sequences, 1);
  const int64_t length = problem.logits.tokens / sequences;
  int64_t shares = ceil_div(length, kWarps);  // of a sequence
  if (problem.counts.rows) {
    shares = std::min<int64_t>(shares, ceil_div(kCountingBlocks * sm_count(), sequences));
    const size_t bytes = (size_t{1} + problem.counts.sequences) * problem.logits.experts * sizeof(int);
    check_cuda(cudaMemsetAsync(problem.counts.rows, 0, bytes, stream), "clearing the experts' counts");
  }
  LaunchConfig config = flat_launch(shares * sequences * kThreads, kThreads, stream);
  if (problem.counts.rows) config.start = Start::kAfterPrevious;
  with_items(problem.logits.experts, [&](auto items) {
    constexpr int kItems = decltype(items)::value;
    launch(choose_experts<kItems>, config, problem, sequences, length);
  });
}

void gate_backward(const GateBackward& problem, cudaStream_t stream) {
  require(problem.top_k <= kWarpSize, "gate: expected at most 32 choices");
  with_items(problem.logits.experts, [&](auto items) {
    constexpr int kItems = decltype(items)::value;
    launch(differentiate_choice<kItems>, flat_launch(problem.logits.tokens * kWarpSize, kThreads, stream), problem);
  });
}

}  // namespace megablocks
