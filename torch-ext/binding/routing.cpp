// The operators of csrc/routing. backend/cuda allocates their outputs.
#include "binding/operator.h"
#include "routing/choices.h"
#include "routing/combine.h"
#include "routing/gate.h"
#include "routing/padded_rows.h"
#include "routing/row_map.h"

namespace megablocks {
namespace {

// The last two dimensions; a vector is one row.
Matrix matrix(const Tensor& tensor) {
  return {tensor.data(), tensor.dtype(), tensor.dim() > 1 ? tensor.stride(-2) : 0, tensor.stride(-1)};
}

Matrix matrix(const OptionalTensor& tensor) { return tensor ? matrix(*tensor) : Matrix{}; }

template <class T = void>
T* dense(const Tensor& tensor) {
  require(tensor.is_contiguous(), "expected a contiguous tensor");
  return tensor.data<T>();
}

template <class T = void>
T* dense(const OptionalTensor& tensor) {
  return tensor ? dense<T>(*tensor) : nullptr;
}

void cuda_row_map(const Tensor& expert_ids, const OptionalTensor& expert_weights, const Tensor& scratch,
                  const Tensor& offsets, const Tensor& row_tokens, const Tensor& row_weights, const Tensor& slot_rows) {
  const Routing routing{matrix(expert_ids),      matrix(expert_weights),  {}, false, int(expert_ids.size(0)),
                        int(expert_ids.size(1)), int(offsets.numel() - 1), int(row_tokens.numel())};
  const RowMap map{routing, dense<int>(offsets), dense<int>(row_tokens), expert_weights ? dense(row_weights) : nullptr,
                   dense<int>(slot_rows)};
  row_map(map, dense<int>(scratch), scratch.numel(), offsets.stream());
}
MEGABLOCKS_OPERATOR(cuda_row_map,
                    "Tensor expert_ids, Tensor? expert_weights, Tensor! scratch, Tensor! offsets, Tensor! row_tokens, "
                    "Tensor! row_weights, Tensor! slot_rows");

void cuda_clear_spare_rows(const Tensor& rows, const Tensor& offsets) {
  clear_spare_rows(dense(rows), rows.size(0), rows.size(1) * size_of(rows.dtype()),
                   dense<int>(offsets) + offsets.numel() - 1, rows.stream());
}
MEGABLOCKS_OPERATOR(cuda_clear_spare_rows, "Tensor! rows, Tensor offsets");

// `rows` is [R, H] with `slot_rows`, and [T, K, H] without.
void cuda_combine(const Tensor& rows, const OptionalTensor& slot_rows, const OptionalTensor& weights,
                  const OptionalTensor& row_scales, const OptionalTensor& out_scale, const Tensor& out) {
  combine({matrix(rows), rows.size(-2), dense<int>(slot_rows), slot_rows ? 0 : rows.stride(0), matrix(weights),
           dense<float>(row_scales), dense<float>(out_scale), matrix(out), out.size(0), out.size(1),
           int(slot_rows ? slot_rows->size(1) : rows.size(1))},
          out.stream());
}
MEGABLOCKS_OPERATOR(cuda_combine,
                    "Tensor rows, Tensor? slot_rows, Tensor? weights, Tensor? row_scales, Tensor? out_scale, "
                    "Tensor! out");

void cuda_slot_sums(const Tensor& partials, const Tensor& slot_rows, const OptionalTensor& by_expert,
                    const OptionalTensor& expert_ids, const Tensor& out) {
  RowMap map{{matrix(expert_ids), {}, {}, false, int(slot_rows.size(0)), int(slot_rows.size(1))}};
  map.slot_rows = dense<int>(slot_rows);
  slot_sums({map, matrix(partials), int(partials.size(1)), matrix(by_expert), {dense(out), out.dtype(), 1, 1}},
            out.stream());
}
MEGABLOCKS_OPERATOR(cuda_slot_sums,
                    "Tensor partials, Tensor slot_rows, Tensor? by_expert, Tensor? expert_ids, Tensor! out");

Counts counts_of(const OptionalTensor& counts, bool interleaved) {
  return {dense<int>(counts), counts ? int(counts->size(0) - 1) : 0, interleaved};
}

void cuda_gate(const Tensor& logits, const OptionalTensor& mask, const OptionalTensor& bias,
               const OptionalTensor& fixed_mask, const OptionalTensor& fixed_ids, int64_t top_k, int64_t rank_by,
               int64_t groups, int64_t top_groups, int64_t group_top_k, int64_t scoring, double norm, double scale,
               const OptionalTensor& ids, const OptionalTensor& group_ids, const OptionalTensor& weights,
               const OptionalTensor& scores, const OptionalTensor& counts, bool interleaved) {
  gate({{matrix(logits), logits.size(0), int(logits.size(1))},
        static_cast<const bool*>(dense(mask)),
        matrix(bias),
        matrix(fixed_mask),
        matrix(fixed_ids),
        {int(top_k), RankBy(rank_by), int(groups), int(top_groups), int(group_top_k)},
        {Scoring(scoring), float(norm), float(scale)},
        dense<int64_t>(ids),
        dense<int64_t>(group_ids),
        matrix(weights),
        matrix(scores),
        counts_of(counts, interleaved)},
       logits.stream());
}
MEGABLOCKS_OPERATOR(cuda_gate,
                    "Tensor logits, Tensor? mask, Tensor? bias, Tensor? fixed_mask, Tensor? fixed_ids, int top_k, "
                    "int rank_by, int groups, int top_groups, int group_top_k, int scoring, float norm, float scale, "
                    "Tensor!? ids, Tensor!? group_ids, Tensor!? weights, Tensor!? scores, Tensor!? counts, "
                    "bool interleaved");

void cuda_gate_backward(const OptionalTensor& grad_weights, const OptionalTensor& grad_scores, const Tensor& logits,
                        const Tensor& ids, const OptionalTensor& counts, int64_t scoring, double norm, double scale,
                        bool interleaved, double batch_loss, double sequence_loss, double z_loss,
                        const Tensor& grad_logits) {
  gate_backward({{matrix(logits), logits.size(0), int(logits.size(1))},
                 dense<int64_t>(ids),
                 int(ids.size(1)),
                 {Scoring(scoring), float(norm), float(scale)},
                 matrix(grad_weights),
                 matrix(grad_scores),
                 matrix(grad_logits),
                 counts_of(counts, interleaved),
                 {float(batch_loss), float(sequence_loss), float(z_loss)}},
                logits.stream());
}
MEGABLOCKS_OPERATOR(cuda_gate_backward,
                    "Tensor? grad_weights, Tensor? grad_scores, Tensor logits, Tensor ids, Tensor? counts, "
                    "int scoring, float norm, float scale, bool interleaved, float batch_loss, float sequence_loss, "
                    "float z_loss, Tensor! grad_logits");

void cuda_place_choices(const Tensor& ids, const Tensor& weights, const OptionalTensor& mask,
                        const OptionalTensor& replicas, const OptionalTensor& replica_counts, int64_t experts,
                        int64_t first_replica, int64_t run, int64_t rank, int64_t ranks, const Tensor& chosen,
                        const Tensor& out_ids, const Tensor& out_weights) {
  place_choices({dense<int64_t>(ids), dense<float>(weights), matrix(mask), matrix(replicas), matrix(replica_counts),
                 replicas ? replicas->size(1) : 0, first_replica, RankShare{run, rank, ranks}, matrix(chosen),
                 dense<int64_t>(out_ids), dense<float>(out_weights), ids.size(0), int(ids.size(1)),
                 int(out_ids.size(1) - ids.size(1)), int(experts)},
                ids.stream());
}
MEGABLOCKS_OPERATOR(cuda_place_choices,
                    "Tensor ids, Tensor weights, Tensor? mask, Tensor? replicas, Tensor? replica_counts, int experts, "
                    "int first_replica, int run, int rank, int ranks, Tensor! chosen, Tensor! out_ids, "
                    "Tensor! out_weights");

void cuda_mask_by_rank(const Tensor& ids, int64_t run, int64_t rank, int64_t ranks, const Tensor& out) {
  mask_by_rank(matrix(ids), ids.size(0), ids.size(1), {run, rank, ranks}, matrix(out), out.stream());
}
MEGABLOCKS_OPERATOR(cuda_mask_by_rank, "Tensor ids, int run, int rank, int ranks, Tensor! out");

void cuda_drop_repeats(const Tensor& ids) { drop_repeats(matrix(ids), ids.size(0), ids.size(1), ids.stream()); }
MEGABLOCKS_OPERATOR(cuda_drop_repeats, "Tensor! ids");

void cuda_normalize_weights(const Tensor& weights, const Tensor& sums, const Tensor& normalized) {
  normalize_weights(matrix(weights), weights.size(0), weights.size(1), dense(sums), dense(normalized), sums.stream());
}
MEGABLOCKS_OPERATOR(cuda_normalize_weights, "Tensor weights, Tensor! sums, Tensor! normalized");

void cuda_scale_counts(const Tensor& counts, double scale, const Tensor& out) {
  scale_counts(dense<int>(counts), counts.numel(), scale, dense<float>(out), out.stream());
}
MEGABLOCKS_OPERATOR(cuda_scale_counts, "Tensor counts, float scale, Tensor! out");

PaddedGroups padded_groups(const Tensor& offsets, const Tensor& starts, const Tensor& ends) {
  return {dense<int>(offsets), dense<int>(starts), dense<int>(ends), int(starts.numel())};
}

void cuda_pad_groups(const Tensor& offsets, int64_t alignment, const Tensor& starts, const Tensor& ends,
                     const Tensor& sizes) {
  pad_groups(padded_groups(offsets, starts, ends), alignment, dense<int>(sizes), offsets.stream());
}
MEGABLOCKS_OPERATOR(cuda_pad_groups, "Tensor offsets, int alignment, Tensor! starts, Tensor! ends, Tensor! sizes");

void cuda_pad_row_map(const Tensor& offsets, const Tensor& starts, const Tensor& ends, const Tensor& slot_rows,
                      const Tensor& row_experts, const Tensor& row_tokens, const Tensor& row_slots,
                      const Tensor& padded_slot_rows) {
  pad_row_map({padded_groups(offsets, starts, ends), dense<int>(slot_rows), int(slot_rows.numel()),
               int(slot_rows.size(1)), int(row_experts.numel()), dense<int>(row_experts), dense<int>(row_tokens),
               dense<int>(row_slots), dense<int>(padded_slot_rows)},
              offsets.stream());
}
MEGABLOCKS_OPERATOR(cuda_pad_row_map,
                    "Tensor offsets, Tensor starts, Tensor ends, Tensor slot_rows, Tensor! row_experts, "
                    "Tensor! row_tokens, Tensor! row_slots, Tensor! padded_slot_rows");

void cuda_expand_rows(const Tensor& x, const Tensor& slot_rows, const Tensor& filled, const Tensor& out) {
  expand_rows({matrix(x), dense<int>(slot_rows), dense<uint8_t>(filled), matrix(out), x.size(0), x.size(1), out.size(0),
               int(slot_rows.size(1))},
              out.stream());
}
MEGABLOCKS_OPERATOR(cuda_expand_rows, "Tensor x, Tensor slot_rows, Tensor! filled, Tensor! out");

}  // namespace
}  // namespace megablocks
