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

// Each expert's slots: in the whole batch, and then in each sequence.
struct Counts {
  int* rows;         // dense [1 + sequences, E], optional
  int sequences;     // divides T, or is 0
  bool interleaved;  // the tokens are [length, sequences], not [sequences, length]
};

// The weights of the losses whose gradients backward adds.
struct Losses {
  float batch, sequence, z;
};

struct GateForward {
  Logits logits;
  const bool* mask;   // dense [T], optional: false at padding
  Matrix bias;        // [1, E], optional
  Matrix fixed_mask;  // uint8 [1, T], optional: the tokens that take their ids from `fixed_ids`
  Matrix fixed_ids;   // [T, K]
  Selection selection;
  Weighting weighting;
  int64_t* ids;        // [T, K]
  int64_t* group_ids;  // [T, top_groups], optional
  Matrix weights;      // [T, K], optional
  Matrix scores;       // [T, E]; optional, unless experts are ranked by it
  Counts counts;
};

struct GateBackward {
  Logits logits;
  const int64_t* ids;  // [T, K]; -1 at padding
  int top_k;
  Weighting weighting;
  Matrix grad_weights;  // [T, K], optional
  Matrix grad_scores;   // [T, E], optional
  Matrix grad_logits;   // [T, E]
  Counts counts;        // without them there are no losses
  Losses losses;
};

void gate(const GateForward& problem, cudaStream_t stream);
void gate_backward(const GateBackward& problem, cudaStream_t stream);

}  // namespace megablocks
