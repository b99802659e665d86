// The grouped GEMM for MXFP4 weights. They stay packed as far as shared memory, and are unpacked into registers.
//
// Only wgmma's first operand can come from registers, so the weights are that one, and the rows are the second: a tile
// is 96 pairs of outputs by up to 192 rows, and costs as much as it has rows, in chunks of 32. A pair is a gate and its
// up, or two neighbours; one lane holds both. Warpgroup 0 loads, and the other three take 32 pairs each. They do not
// wait for one another, so while one unpacks or stores the others keep the tensor cores busy.
//
// A lane unpacks a whole word of a block, which gives it other inputs than wgmma expects of it. The rows are therefore
// kept with their columns in the matching order: see `shuffled`, and mxfp4_gather.cu for the first product's.
#include "packed/mxfp4_gemm.h"

#include "activation.cuh"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/tensor_map.h"
#include "packed/mxfp4.cuh"
#include "packed/mxfp4_ptx.cuh"
#include "ptx/copy.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/wgmma.cuh"

namespace megablocks::packed {
namespace {

constexpr int kGroups = 3, kGroupPairs = 32, kPairs = kGroups * kGroupPairs, kThreads = 128 * (1 + kGroups);
constexpr int kChunk = 32, kChunks = 6;  // rows
constexpr int kDepth = 64, kStages = 6;  // inputs
constexpr int kProducerRegisters = 56, kConsumerRegisters = 152;

// Where a column of the rows is kept: value 4a + b of a block is its input 8b + a to wgmma.
__device__ int shuffled(int column) { return column / 32 * 32 + column % 4 * 8 + column % 32 / 4; }

struct Problem {
  CUtensorMap in, halves[2];  // the first and the second output of every pair
  Projection projection;
  gemm::Groups groups;
  bfloat16* out;
  bool shuffle;  // whether `out` goes on to the down product

  __host__ __device__ int pairs() const { return projection.paired() ? projection.outputs : projection.outputs / 2; }
  // Which output of its part that half of a pair is. Past the edge it is the last pair's.
  __device__ int output(int pair, int half) const {
    pair = min(pair, pairs() - 1);
    return projection.paired() ? pair : 2 * pair + half;
  }
  __device__ const uint8_t* scales(int expert, int pair, int half) const {
    const Weights::Part& strides = projection.parts[0];
    return projection.parts[half].scales + expert * strides.expert_stride + output(pair, half) * strides.pitch;
  }
};

struct alignas(1024) Stage {
  uint8_t codes[2][kPairs][kDepth / 2];                // 32-byte swizzle
  uint8_t scales[2][kPairs][4];                        // the aligned word that holds a stage's two
  alignas(1024) bfloat16 in[kChunks][kChunk][kDepth];  // 128-byte swizzle
};

struct Shared {
  Stage stages[kStages];
  bfloat16 results[kGroups][2][kChunk][2 * kGroupPairs + 8];  // padded against bank conflicts
  uint64_t full[kStages], empty[kStages];
};

__device__ uint32_t address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

struct Ring {
  int index = 0;
  uint32_t parity = 0;

  __device__ void operator++() {
    if (++index == kStages) index = 0, parity ^= 1;
  }
};

struct Tile {
  int expert, first_pair, first_row, rows;

  __device__ int chunks() const { return ceil_div(rows, kChunk); }
};

// Calls `body` for this block's tiles. An expert's rows are cut evenly, so that tiles cost about the same.
template <class Body>
__device__ __forceinline__ void for_each_tile(const Problem& problem, Body&& body) {
  const unsigned columns = ceil_div(problem.pairs(), kPairs);
  unsigned index = blockIdx.x;
#pragma unroll 1
  for (int expert = 0; expert < problem.groups.experts; ++expert) {
    const int begin = problem.groups.offsets[expert], end = problem.groups.offsets[expert + 1];
    const unsigned chunks = ceil_div(unsigned(end - begin), kChunk), cuts = ceil_div(chunks, kChunks);
    for (; index < cuts * columns; index += gridDim.x) {
      const unsigned cut = index / columns, share = chunks / cuts, longer = chunks % cuts;
      const int row = begin + kChunk * (cut * share + min(cut, longer));
      body(Tile{expert, int(index % columns * kPairs), row, min(int(share + (cut < longer)) * kChunk, end - row)});
    }
    index -= cuts * columns;
  }
}

// One thread. A chunk's last rows may be the next expert's: they only spoil results that are not stored.
__device__ void load_boxes(const Problem& problem, Shared& shared) {
  Ring ring;
  for_each_tile(problem, [&](const Tile& tile) {
    for (int k = 0; k < problem.projection.inputs; k += kDepth, ++ring) {
      Stage& stage = shared.stages[ring.index];
      const uint32_t full = address_of(shared.full + ring.index);
      ptx::wait(address_of(shared.empty + ring.index), ring.parity ^ 1);
      ptx::arrive_expecting(full, sizeof(stage.codes) + tile.chunks() * sizeof(stage.in[0]));
      for (int half = 0; half < 2; ++half) {
        const int3 at{k / 2, tile.first_pair, tile.expert};
        ptx::tma_load(address_of(stage.codes[half]), problem.halves + half, at, full);
      }
#pragma unroll 1
      for (int chunk = 0; chunk < tile.chunks(); ++chunk) {
        const int3 at{k, tile.first_row + chunk * kChunk, 0};
        ptx::tma_load(address_of(stage.in[chunk]), &problem.in, at, full);
      }
    }
  });
}

// One thread for each pair: a row of scales is no multiple of 16 bytes, so TMA cannot read it.
__device__ void load_scales(const Problem& problem, Shared& shared, int pair) {
  Ring ring;
  for_each_tile(problem, [&](const Tile& tile) {
    const uint8_t* const rows[] = {problem.scales(tile.expert, tile.first_pair + pair, 0),
                                   problem.scales(tile.expert, tile.first_pair + pair, 1)};
    for (int block = 0; block < problem.projection.inputs / kMxfp4Block; block += 2, ++ring) {
      ptx::wait(address_of(shared.empty + ring.index), ring.parity ^ 1);
      for (int half = 0; half < 2; ++half) {
        const uintptr_t word = reinterpret_cast<uintptr_t>(rows[half] + block) & ~uintptr_t{3};
        ptx::cp_async_word(address_of(shared.stages[ring.index].scales[half][pair]), reinterpret_cast<void*>(word));
      }
      ptx::arrive_after_cp_async(address_of(shared.full + ring.index));
    }
  });
}

class Consumer {
 public:
  __device__ Consumer(const Problem& problem, Shared& shared, int warp)
      : problem_(problem), shared_(shared), warp_(warp), lane_(threadIdx.x % kWarpSize), pair_(8 * warp + lane_ / 4) {}

  __device__ void run(const Tile& tile) {
    const Projection& p = problem_.projection;
    bfloat16 bias[2] = {};
    for (int half = 0; half < 2 && p.bias; ++half) {
      const int64_t part = p.paired() ? 2 * tile.expert + half : tile.expert;
      bias[half] =
          static_cast<const bfloat16*>(p.bias)[part * p.outputs + problem_.output(tile.first_pair + pair_, half)];
    }
    float sums[96] = {};
    multiply<kChunks>(tile, sums);
#pragma unroll 1
    for (int row = 0; row < tile.rows; row += kChunk) {
      store_chunk(tile, row, sums, bias);
#pragma unroll
      for (int i = 0; i < 80; ++i) sums[i] = sums[i + 16];  // registers have no index, so the next chunk moves down
    }
  }

 private:
  // A lane's eight values of one block, in the first and the second output of its pair.
  struct Block {
    uint4 first, second;
  };

  // A lane's share of a stage: a word and a scale of each of those outputs, for one block and then the other.
  struct Packed {
    uint4 words;
    uint32_t scales[4];

    __device__ __forceinline__ Block unpack(int block) const {
      const auto half = [&](int i) { return unpack_strided(word_of(words, i), scale_factors(scales[i])); };
      return {half(2 * block), half(2 * block + 1)};
    }
  };

  // Waits for the ring's stage. `places` say where its scales lie in their words, and move on to the next stage's.
  __device__ __forceinline__ Packed receive(int (&places)[2]) const {
    const Stage& stage = shared_.stages[ring_.index];
    const int line = 8 * warp_ + lane_ % 8, codes = 16 * (lane_ / 16 ^ line / 4 % 2);
    ptx::wait(address_of(shared_.full + ring_.index), ring_.parity);
    Packed packed{ptx::load_matrices(address_of(stage.codes[lane_ / 8 % 2][line] + codes))};
#pragma unroll
    for (int i = 0; i < 4; ++i) packed.scales[i] = stage.scales[i % 2][pair_][places[i % 2] + i / 2];
    places[0] ^= 2, places[1] ^= 2;
    return packed;
  }

  template <int kUsed>
  __device__ __forceinline__ void multiply(const Tile& tile, float (&sums)[96]) {
    if constexpr (kUsed > 1) {
      if (tile.chunks() < kUsed) return multiply<kUsed - 1>(tile, sums);
    }
    const auto place_in_word = [&](int half) {
      return int(reinterpret_cast<uintptr_t>(problem_.scales(tile.expert, tile.first_pair + pair_, half)) % 4);
    };
    int places[] = {place_in_word(0), place_in_word(1)};
    const auto add = [&](const Block& block, uint64_t rows) {
      const auto& [first, second] = block;
      ptx::wgmma_begin();
      ptx::wgmma_from_registers<kUsed * kChunk>(sums, {first.x, second.x, first.y, second.y}, rows);
      ptx::wgmma_from_registers<kUsed * kChunk>(sums, {first.z, second.z, first.w, second.w}, rows + 2);
      ptx::wgmma_commit();
    };

    // Each block is unpacked while the one before is multiplied. No product runs on into the next iteration, or ptxas
    // would serialise them all.
    Packed packed = receive(places);
    Block even = packed.unpack(0);
#pragma unroll 1
    for (int k = kDepth; k <= problem_.projection.inputs; k += kDepth) {
      const uint64_t rows = ptx::matrix_descriptor(address_of(shared_.stages[ring_.index].in), 0);
      const uint32_t empty = address_of(shared_.empty + ring_.index);
      add(even, rows);
      add(packed.unpack(1), rows + 4);
      ++ring_;
      if (k < problem_.projection.inputs) {
        packed = receive(places);
        ptx::wgmma_wait<1>();
        even = packed.unpack(0);
      }
      ptx::wgmma_wait<0>();
      if (lane_ == 0) ptx::arrive(empty);
    }
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // keeps their readers behind the wait
  }

  // The first 16 sums go through shared memory, which turns them round: a lane has outputs, and memory has rows.
  __device__ __forceinline__ void store_chunk(const Tile& tile, int first, const float (&sums)[96],
                                              const bfloat16 (&bias)[2]) {
    const Projection& p = problem_.projection;
    const int group = warp_ / 4, width = p.activation.gate == Gate::kNone ? 2 : 1;  // the results of a pair
    auto& results = shared_.results[group][turn_ ^= 1];
    float preact[2][8], values[2][8], unused[8];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      preact[i / 2 % 2][i / 4 * 2 + i % 2] = fmaf(sums[i], kMxfp4Shortfall, to_float(bias[i / 2 % 2]));
    const auto put = [&](int column, const float (&eight)[8]) {
      if (problem_.shuffle) column = shuffled(column);
#pragma unroll
      for (int i = 0; i < 8; ++i) results[i / 2 * 8 + lane_ % 4 * 2 + i % 2][column] = from_float<bfloat16>(eight[i]);
    };
    activate(p.activation, preact[0], values[0], unused);
    if (width == 2) {
      activate(p.activation, preact[1], values[1], unused);
      put(pair_ % kGroupPairs * 2 + 1, values[1]);
    } else {
      gate_factor(p.activation, preact[1], unused);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[0][i] *= preact[1][i];
    }
    put(pair_ % kGroupPairs * width, values[0]);

    // The warpgroup has written this buffer, and has read the other one, which it writes next.
    ptx::named_sync(1 + group, 128);
    const int row = threadIdx.x % 128 / 4, first_pair = tile.first_pair + group * kGroupPairs;
    if (first + row >= tile.rows || first_pair >= problem_.pairs()) return;
    bfloat16* const out = problem_.out + int64_t{tile.first_row + first + row} * p.results() + first_pair * width;
    for (int column = lane_ % 4 * 8; column < kGroupPairs * width; column += 32) {
      store_vector(out + column, load_vector(results[row] + column));
    }
  }

  const Problem& problem_;
  Shared& shared_;
  const int warp_, lane_, pair_;
  Ring ring_;
  int turn_ = 0;
};

__global__ __launch_bounds__(kThreads, 1) void mxfp4_gemm(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  if (threadIdx.x < kStages) {
    ptx::init_barrier(address_of(shared.full + threadIdx.x), 1 + kPairs);
    ptx::init_barrier(address_of(shared.empty + threadIdx.x), 4 * kGroups);
    ptx::publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();
  allow_next_kernel();

  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp < kPairs / kWarpSize) load_scales(problem, shared, threadIdx.x);
    else if (ptx::elect_one()) load_boxes(problem, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer consumer(problem, shared, warp - 4);
    for_each_tile(problem, [&](const Tile& tile) { consumer.run(tile); });
  }
}

void launch_product(const void* in, const gemm::Groups& groups, const Projection& p, void* out, bool shuffle,
                    cudaStream_t stream) {
  Problem problem{{}, {}, p, groups, static_cast<bfloat16*>(out), shuffle};
  const uint64_t inputs = p.inputs, pairs = problem.pairs(), experts = groups.experts, row_bytes = inputs / 2;
  problem.in = tensor_map(in, CU_TENSOR_MAP_DATA_TYPE_UINT16, {inputs, uint64_t(groups.rows), 1}, {2 * inputs, 2 * inputs},
                          {kDepth, kChunk, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
  for (int half = 0; half < 2; ++half) {
    const Weights::Part& part = p.parts[half];
    const char* const codes = static_cast<const char*>(part.values) + (p.paired() ? 0 : half * row_bytes);
    problem.halves[half] = tensor_map(codes, CU_TENSOR_MAP_DATA_TYPE_UINT8, {row_bytes, pairs, experts},
                                      {p.paired() ? row_bytes : 2 * row_bytes, part.expert_stride * sizeof(uint4)},
                                      {kDepth / 2, kPairs, 1}, CU_TENSOR_MAP_SWIZZLE_32B);
  }
  launch(mxfp4_gemm, {unsigned(sm_budget()), kThreads, sizeof(Shared), stream, Start::kEarly}, problem);
}

}  // namespace

void mxfp4_rows(void* rows, const gemm::Groups& groups, const Projection& up, const Projection& down, void* scratch,
                cudaStream_t stream) {
  launch_product(rows, groups, up, scratch, true, stream);
  launch_product(scratch, groups, down, rows, false, stream);
}

}  // namespace megablocks::packed
