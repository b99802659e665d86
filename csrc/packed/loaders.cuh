// The four warps that feed the packed GEMM: one finds the tiles and loads their weights, two gather the rows, and one
// hands those on.
#pragma once

#include "grouped_gemm/drain.cuh"
#include "grouped_gemm/schedule.cuh"
#include "packed/pipeline.cuh"

namespace megablocks::packed {

// Calls `body` for this block's tiles, as one warp that has an expert in each lane. An expert's rows are cut evenly, so
// that its tiles cost about the same.
template <class Body>
__device__ __forceinline__ void for_each_tile(const Problem& problem, Body&& body) {
  const auto& [offsets, experts, all_rows] = problem.groups;
  const unsigned blocks = ceil_div(problem.strips, problem.width);
  unsigned index = blockIdx.x;
  for (int first_expert = 0; first_expert < experts; first_expert += kWarpSize) {
    const int own_begin = offsets[min(first_expert + lane(), experts)];
    const int own_rows = offsets[min(first_expert + lane() + 1, experts)] - own_begin;
    unsigned end = ceil_div(own_rows, kTileRows) * blocks;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const unsigned before = __shfl_up_sync(kFullWarp, end, distance);
      if (lane() >= distance) end += before;
    }
    const unsigned total = __shfl_sync(kFullWarp, end, kWarpSize - 1);
    for (; index < total; index += gridDim.x) {
      const int owner = __ffs(__ballot_sync(kFullWarp, index < end)) - 1;
      const unsigned rows = __shfl_sync(kFullWarp, own_rows, owner);
      const unsigned chunks = ceil_div(rows, kChunk), cuts = ceil_div(chunks, kChunks);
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
template <Format kFormat, bool kFlipped>
__device__ void load_weights(const Problem& problem) {
  constexpr int kBits = bits_of(kFormat);
  Mailbox mailbox;
  WeightsRing ring;
  for_each_tile(problem, [&](const Tile& tile) {
    const int strips = min(problem.width, problem.strips - tile.strip);
    if constexpr (!kFlipped) prefetch_scales(problem, tile, strips);
    mailbox.post(tile);
    for (int part = 0; part < problem.joined_parts(); ++part) {
      for (int k = 0; k < problem.padded_inputs(tile); k += depth_of(kFormat), ++ring) {
        ring.wait_until_empty();
        if (ptx::elect_one()) {
          ptx::arrive_expecting(ring.full(), strips * kStripBytes);
#pragma unroll 1
          for (int i = 0; i < 2 * strips; i += kFlipped ? 2 : 1) {
            const Half half = problem.half(tile.strip + i / 2, i % 2);
            const int3 at = kFlipped ? int3{half.output / 8 * kBits, k, tile.expert}
                                     : int3{k / 8 * kBits, half.output, tile.expert};
            const uint32_t box = address_of(shared().weights[ring.slot()]) + i * kStripBytes / 2;
            ptx::tma_load(box, problem.maps + (part | half.part), at, ring.full());
          }
        }
        __syncwarp();
      }
    }
  });
  mailbox.post({-1});
}

// Eight threads copy a line, so each serves every eighth. A tile's last row fills up its last chunk.
__device__ inline void load_rows(const Problem& problem, int thread) {
  constexpr int kStride = kRowLoaders / 8, kLines = kTileRows / kStride;
  const int first_line = thread / 8, chunk = thread % 8;
  Mailbox mailbox;
  RowsRing ring;
  for (Tile tile; (tile = mailbox.receive()).expert >= 0;) {
    const int chunks = ceil_div(tile.rows, kChunk);
    // The parts of the weights, and then the extra steps, which take a stage each.
#pragma unroll 1
    for (int part = 0; part < problem.joined_parts() + (problem.rank > 0); ++part) {
      const bool extra = part == problem.joined_parts();
      const gemm::Matrix source = extra ? problem.thin : problem.x;
      const int inputs = extra ? problem.rank : problem.weights.inputs, depth = extra ? kStep : depth_of(tile.rows);
      uint32_t starts[kLines];  // of this thread's lines, in chunks. Each of a line's eight threads looks up three
#pragma unroll
      for (int j = 0; j < kLines; j += 8) {
        const int row = tile.m + min(first_line + kStride * (j + chunk), tile.rows - 1);
        starts[j] = (problem.gather && !extra ? problem.gather[row] : row) * source.pitch + (extra ? 0 : part * inputs / 8);
      }
#pragma unroll
      for (int i = kLines - 1; i >= 0; --i) starts[i] = __shfl_sync(kFullWarp, starts[i / 8 * 8], i % 8, 8);

#pragma unroll 1
      for (int k = 0; k < inputs; ++ring) {
        uint32_t line = address_of(shared().rows[ring.slot()]) + gemm::swizzled(first_line, chunk);
        ring.wait_until_empty();
#pragma unroll 1
        for (const int end = k + depth; k < end; k += kStep, line += 128 * kChunk * chunks) {
          const uint32_t column = k / 8u + chunk;
#pragma unroll
          for (int i = 0; i < kLines; ++i) {
            if (kStride * i % kChunk == 0 && kStride * i == kChunk * chunks) break;
            ptx::cp_async(line + 128 * kStride * i, source.data + (starts[i] + column), 8 * column >= inputs);
          }
        }
        ptx::arrive_after_cp_async(address_of(shared().landed + ring.slot()));
      }
    }
  }
  ptx::commit_cp_async();
  ptx::wait_for_cp_async<0>();
}

// wgmma sees what cp.async wrote only after a fence, and a fence waits for all of its thread's loads: so
// neither the loaders nor the consumers can afford it.
__device__ inline void fence_rows(const Problem& problem) {
  Mailbox mailbox;
  RowsRing ring;
  for (Tile tile; (tile = mailbox.receive()).expert >= 0;) {
    const int inputs = problem.joined_parts() * problem.padded_inputs(tile);
    for (int k = 0; k < inputs + problem.rank; k += k < inputs ? depth_of(tile.rows) : kStep, ++ring) {
      ptx::wait(address_of(shared().landed + ring.slot()), ring.parity());
      ptx::fence_async_proxy();
      if (ptx::elect_one()) ptx::arrive(ring.full());
    }
  }
}

}  // namespace megablocks::packed
