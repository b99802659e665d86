#include "decode/grouped.h"

#include "common/runtime.h"
#include "decode/mxfp4_gather.h"
#include "decode/mxfp4_gemm.h"
#include "grouped_gemm/grouped_gemm.h"
#include "routing/combine.h"
#include "routing/row_map.h"

namespace megablocks::decode {
namespace {

gemm::Weights weights_of(const Projection& p) {
  gemm::Weights weights{{}, p.paired() ? 2 : 1, p.outputs, p.inputs, p.storage == Storage::kColumnMajor};
  for (int i = 0; i < 2; ++i) weights.parts[i] = {const_cast<void*>(p.parts[i]), p.expert_stride, p.pitch};
  return weights;
}

int count_ints(const Routing& routing) { return 256 * (routing.experts + 2); }

}  // namespace

bool can_group(const Layer& layer) {
  if (current_device().major != 9) return false;
  return layer.up.storage != Storage::kMxfp4 || (suits_mxfp4_gemm(layer.up) && suits_mxfp4_gemm(layer.down));
}

// 16-bit [T * K, H] and [T * K, F], then the row map's counts, which need their alignment, and its three results.
int64_t grouped_scratch_bytes(const Layer& layer) {
  const int64_t slots = layer.routing.slots();
  return 2 * slots * (layer.down.outputs + layer.down.inputs) +
         4 * (count_ints(layer.routing) + layer.routing.experts + 1 + 2 * slots);
}

void grouped_experts(const Layer& layer, void* scratch, void* out, cudaStream_t stream) {
  const auto& [dtype, x, routing, up, down] = layer;
  const int64_t slots = routing.slots(), hidden = down.outputs, features = down.inputs;
  uint16_t *const rows = static_cast<uint16_t*>(scratch), *const activated = rows + slots * hidden;
  int *const counts = reinterpret_cast<int*>(activated + slots * features), *const offsets =
                                                                                counts + count_ints(routing);
  int *const tokens = offsets + routing.experts + 1, *const slot_rows = tokens + slots;

  const RowMap map{routing.ids, {}, int(slots), routing.top_k, routing.experts, offsets, tokens, nullptr, slot_rows};
  if (up.storage == Storage::kMxfp4) {
    row_map_and_gather(map, counts, count_ints(routing), x, rows, int(hidden), stream);
    mxfp4_rows(rows, {offsets, routing.experts, routing.slots()}, up, down, activated, stream);
  } else {
    row_map(map, counts, count_ints(routing), stream);
    const gemm::Groups groups{offsets, routing.experts, slots};
    const gemm::Rows gathered{const_cast<void*>(x), routing.tokens, hidden, hidden, tokens};
    const gemm::Rows between{activated, slots, features, features};
    gemm::activated_matmul(dtype, gathered, weights_of(up), up.bias, groups, up.activation, {}, between, stream);
    gemm::matmul(dtype, between, weights_of(down), down.bias, groups, {rows, slots, hidden, hidden}, stream);
  }
  combine({{rows, dtype, hidden, 1}, slots, slot_rows, 0, routing.weights, nullptr, nullptr, {out, dtype, hidden, 1},
           routing.tokens, hidden, routing.top_k},
          stream);
}

}  // namespace megablocks::decode
