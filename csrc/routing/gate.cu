// A warp routes one token, in registers. Expert `i * 32 + lane` is item i of its lane, and lane k has choice k.
#include "routing/gate.h"

#include "routing/matrix.cuh"
#include "routing/top_k.cuh"

namespace megablocks {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxItems = 32;
constexpr float kNormEpsilon = 1e-20f;

__device__ float warp_sum(float x) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(kFullWarp, x, distance);
  return x;
}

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

template <int kItems>
__global__ void __launch_bounds__(kThreads) choose_experts(const GateForward problem) {
  follow_previous_kernel();
  const int64_t token = global_thread() / kWarpSize;
  if (token >= problem.logits.tokens) return;
  const Selection& selection = problem.selection;
  const int experts = problem.logits.experts, top_k = selection.top_k, k = lane_index();

  float bias[kItems] = {};
  if (problem.bias.data) load_row(problem.bias, 0, experts, 0, bias);
  const Scores<kItems> scores(problem.logits, token, problem.weighting.scoring);
  float rounded[kItems];
  memcpy(rounded, scores.values, sizeof(rounded));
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
  if (k < top_k) problem.ids[token * top_k + k] = expert;

  if (!problem.weights.data) return;
  float weight = scores.of(expert);
  if (problem.weighting.norm != 0) weight /= Norm(weight, top_k, problem.weighting.norm).value;
  if (k < top_k) store_float(problem.weights, token, k, weight * problem.weighting.scale);
}

template <int kItems>
__global__ void __launch_bounds__(kThreads) differentiate_choice(const GateBackward problem) {
  follow_previous_kernel();
  const int64_t token = global_thread() / kWarpSize;
  if (token >= problem.logits.tokens) return;
  const Weighting& weighting = problem.weighting;
  const int experts = problem.logits.experts, top_k = problem.grad_weights.data ? problem.top_k : 0, k = lane_index();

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
  with_items(problem.logits.experts, [&](auto items) {
    constexpr int kItems = decltype(items)::value;
    launch(choose_experts<kItems>, flat_launch(problem.logits.tokens * kWarpSize, kThreads, stream), problem);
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
