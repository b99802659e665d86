// The top-k gate. backend/router.py explains the settings, and backend/reference/gate.py defines the results.
#pragma once

#include <cuda_runtime_api.h>

#include "routing/matrix.h"

namespace megablocks {

enum class Scoring { kIdentity, kSoftmax, kSigmoid, kSqrtSoftplus };
enum class RankBy { kLogits, kScores, kRoundedScores };

struct Weighting {
  Scoring scoring;
  float norm;
  float scale;
};

struct Selection {
  int top_k;  // at most 32
  RankBy rank_by;
  int groups;  // at most 32
  int top_groups;
  int group_top_k;
};

struct Logits {
  Matrix matrix;  // [T, E]
  int64_t tokens;
  int experts;  // at most 1024
};

struct GateForward {
  Logits logits;
  Matrix bias;        // [1, E], optional
  Matrix fixed_mask;  // uint8 [1, T], optional: the tokens that take their ids from `fixed_ids`
  Matrix fixed_ids;   // [T, K]
  Selection selection;
  Weighting weighting;
  int64_t* ids;        // [T, K]
  int64_t* group_ids;  // [T, top_groups], optional
  Matrix weights;      // [T, K], optional
  Matrix scores;       // [T, E]; optional, unless experts are ranked by it
};

struct GateBackward {
  Logits logits;
  const int64_t* ids;  // [T, K]
  int top_k;
  Weighting weighting;
  Matrix grad_weights;  // [T, K], optional
  Matrix grad_scores;   // [T, E], optional
  Matrix grad_logits;   // [T, E]
};

void gate(const GateForward& problem, cudaStream_t stream);
void gate_backward(const GateBackward& problem, cudaStream_t stream);

}  // namespace megablocks
