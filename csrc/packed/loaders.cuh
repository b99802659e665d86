// The two warps that feed the packed GEMM: one finds the tiles and loads their weights, and one loads their rows.
#pragma once

#include "grouped_gemm/schedule.cuh"
#include "packed/pipeline.cuh"

namespace megablocks::packed {

// Calls `body` for this block's tiles, as one warp that has an expert in each lane. An expert's rows are cut evenly, so
// that its tiles cost about the same.
template <class Tiling, class Body>
__device__ __forceinline__ void for_each_tile(const Problem& problem, Body&& body) {
  const auto& [offsets, experts, all_rows] = problem.groups;
  const unsigned blocks = ceil_div(problem.strips, problem.width);
  unsigned index = blockIdx.x;
  for (int first_expert = 0; first_expert < experts; first_expert += kWarpSize) {
    const int own_begin = offsets[min(first_expert + lane(), experts)];
    const int own_rows = offsets[min(first_expert + lane() + 1, experts)] - own_begin;
    unsigned end = ceil_div(own_rows, Tiling::kRows) * blocks;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const unsigned before = __shfl_up_sync(kFullWarp, end, distance);
      if (lane() >= distance) end += before;
    }
    const unsigned total = __shfl_sync(kFullWarp, end, kWarpSize - 1);
    for (; index < total; index += gridDim.x) {
      const int owner = __ffs(__ballot_sync(kFullWarp, index < end)) - 1;
      const unsigned rows = __shfl_sync(kFullWarp, own_rows, owner);
      const unsigned chunks = ceil_div(rows, kChunk), cuts = ceil_div(chunks, Tiling::kChunks);
      const int2 place = gemm::place_in_grid(index + cuts * blocks - __shfl_sync(kFullWarp, end, owner), cuts, blocks);
      const unsigned cut = place.x, share = chunks / cuts, longer = chunks % cuts;
      const unsigned row = kChunk * (cut * share + min(cut, longer));
      body(Tile{first_expert + owner, place.y * problem.width, __shfl_sync(kFullWarp, own_begin, owner) + int(row),
                int(min((share + (cut < longer)) * kChunk, rows - row))});
    }
    index -= total;
  }
}

// The consumers read the scales for themselves, and should not wait for DRAM at the start of a tile.
__device__ inline void prefetch_scales(const Problem& problem, const Tile& tile, int strips) {
  const Scaling& scaling = problem.weights.scaling;
  for (int i = 0; i < 2 * strips; ++i) {
    const Half half = problem.half(tile.strip + i / 2, i % 2);
    const Weights::Part& part = problem.weights.parts[half.part];
    const int64_t index = scaling.index(tile.expert, part.first_output + half.output + lane(), 0);
    ptx::prefetch_l2(static_cast<const char*>(part.scales) + index * scaling.bytes());
  }
}

// In a stage a strip is 64 lines of 128 bytes, one for each output; or if flipped, a short line for each input.
template <Format kFormat, bool kFlipped, class Tiling>
__device__ void load_weights(const Problem& problem) {
  constexpr int kBits = bits_of(kFormat);
  Mailbox mailbox;
  WeightsRing ring;
  for_each_tile<Tiling>(problem, [&](const Tile& tile) {
    const int strips = min(problem.width, problem.strips - tile.strip);
    if constexpr (!kFlipped) prefetch_scales(problem, tile, strips);
    mailbox.post(tile);
    for (int part = 0; part < problem.joined_parts(); ++part) {
      for (int k = 0; k < problem.weights.inputs; k += depth_of(kFormat), ++ring) {
        ring.wait_until_empty();
        if (ptx::elect_one()) {
          ptx::arrive_expecting(ring.full(), strips * kStripBytes);
#pragma unroll 1
          for (int i = 0; i < 2 * strips; i += kFlipped ? 2 : 1) {
            const Half half = problem.half(tile.strip + i / 2, i % 2);
            const int3 at = kFlipped ? int3{half.output / 8 * kBits, k, tile.expert}
                                     : int3{k / 8 * kBits, half.output, tile.expert};
            const uint32_t box = address_of(shared().stages[ring.slot()]) + i * kStripBytes / 2;
            ptx::tma_load(box, problem.maps + (part | half.part), at, ring.full());
          }
        }
        __syncwarp();
      }
    }
  });
  mailbox.post({-1});
}

// A chunk's last rows may be the next expert's: they only spoil results that are not stored.
template <class Tiling>
__device__ void load_rows(const Problem& problem) {
  Mailbox mailbox;
  RowsRing ring;
  for (Tile tile; (tile = mailbox.receive()).expert >= 0;) {
    const auto load_stage = [&](const CUtensorMap* map, int first, int depth) {
      ring.wait_until_empty();
      if (ptx::elect_one()) {
        uint32_t box = address_of(shared().stages[ring.slot()]) + Tiling::kRowsAt;
        ptx::arrive_expecting(ring.full(), 2 * depth * round_up(tile.rows, kChunk));
#pragma unroll 1
        for (int k = first; k < first + depth; k += kStep) {
#pragma unroll 1
          for (int row = 0; row < tile.rows; row += kChunk, box += 2 * kStep * kChunk)
            ptx::tma_load(box, map, {k, tile.m + row, 0}, ring.full());
        }
      }
      __syncwarp();
      ++ring;
    };
    const int inputs = problem.weights.inputs;
    for (int part = 0; part < problem.joined_parts(); ++part) {
      for (int k = 0; k < inputs; k += problem.depth_at(tile, k))
        load_stage(&problem.x, part * inputs + k, problem.depth_at(tile, k));
    }
    for (int k = 0; k < problem.rank; k += kStep) load_stage(&problem.thin, k, kStep);
  }
}

}  // namespace megablocks::packed
