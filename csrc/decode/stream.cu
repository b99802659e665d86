// With few tokens a layer is a stream of weights, and these kernels only try to keep it flowing.
//
// The unit of work is a tile of one expert's outputs, over all its inputs, for a batch of slots. The warps of a block
// take the inputs in turns, so together they read long runs of memory, and then add up their sums in a fixed order.
// Several blocks share an SM, and each has its next tile's first loads in flight while it adds up.
#include "decode/stream.h"

#include "activation.cuh"
#include "common/launch.cuh"
#include "decode/readers.cuh"
#include "decode/slots.cuh"

namespace megablocks::decode {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

constexpr int blocks_per_sm(int octets) { return 4 - octets; }

struct Pass {
  Projection projection;
  Routing routing;
  const void* in;  // up: [T, H]; down: [T * K, F]
  void* out;       // up: [T * K, F]; down: float32 [T * K, H]
  bool down;
  int tiles;
};

// The warps' sums for a tile, in shared memory.
template <int kOutputs, int kBatch>
struct Partials {
  float bias[kOutputs];
  float sums[kWarps][kBatch][kOutputs + 4];  // padded against bank conflicts

  __device__ float total(int row, int column, float factor) const {
    float sum = 0.f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp][row][column];
    return fmaf(sum, factor, bias[column]);
  }
};

// Adds up, activates and stores a tile.
template <class Reader, int kBatch>
__device__ void finish(const Pass& pass, const SortedSlots<kBatch>& sorted, typename SortedSlots<kBatch>::Work work,
                       Tile<Reader::kOutputs> tile, const Partials<Reader::kOutputs, kBatch>& partials) {
  using T = typename Reader::Element;
  const Projection& p = pass.projection;
  const bool gated = p.activation.gate != Gate::kNone, interleaved = p.activation.gate == Gate::kInterleaved;
  const int width = gated ? tile.kHalf : Reader::kOutputs, column = threadIdx.x & (width - 1);
  const int result = (tile.first >> interleaved) + column;
  if (result >= p.results()) return;
#pragma unroll 1
  for (int row = threadIdx.x / Reader::kOutputs << gated | (gated && threadIdx.x & width); row < work.rows;
       row += kThreads / Reader::kOutputs << gated) {
    const int64_t at = int64_t{sorted.slot(work.first_row + row)} * p.results() + result;
    const float preact[] = {partials.total(row, column << interleaved, Reader::kFactor)};
    if (pass.down) {
      static_cast<float*>(pass.out)[at] = preact[0];
      continue;
    }
    float value[1], unused[1], up[] = {1.f};
    activate(p.activation, preact, value, unused);
    if (gated) {
      up[0] = partials.total(row, interleaved ? 2 * column + 1 : column + tile.kHalf, Reader::kFactor);
      gate_factor(p.activation, up, unused);
    }
    static_cast<T*>(pass.out)[at] = from_float<T>(value[0] * up[0]);
  }
}

// A batch has `kOctets` times 8 slots.
template <class Reader, int kOctets>
__global__ __launch_bounds__(kThreads, blocks_per_sm(kOctets)) void project(const __grid_constant__ Pass pass) {
  using T = typename Reader::Element;
  constexpr int kBatch = 8 * kOctets, kOutputs = Reader::kOutputs, kRun = Reader::kRun, kStep = 32 * Reader::kVectors;
  const Projection& p = pass.projection;
  const int warp = threadIdx.x / kWarpSize;
  const int first_k = warp * kStep, k_stride = kWarps * kStep, lane_k = kRun * lane_quarter();

  // The up pass lets the down pass start once the routing is there, which is all that it needs to find its weights.
  if (!pass.down) wait_for_previous_kernel();
  allow_next_kernel();
  extern __shared__ __align__(16) char memory[];
  auto& partials = *reinterpret_cast<Partials<kOutputs, kBatch>*>(memory);
  const SortedSlots<kBatch> sorted(pass.routing, memory + sizeof(partials));
  const auto tile_of = [&](auto work) { return Tile<kOutputs>{work.expert, work.tile * Tile<kOutputs>::span(p)}; };

  // Fewer blocks can fill the bus, but a last round of very few cannot. So all that work do equally many rounds. They
  // are picked at even distances, because neighbours tend to share an SM.
  const unsigned items = sorted.batches() * pass.tiles;
  const unsigned blocks = items ? ceil_div(items, ceil_div(items, gridDim.x)) : 0;
  unsigned item = blockIdx.x * blocks / gridDim.x;
  if ((blockIdx.x + 1) * blocks < (item + 1) * gridDim.x) return wait_for_previous_kernel();

  auto work = sorted.work(item, pass.tiles);
  Reader reader(p, tile_of(work));
  auto weights = reader.load(p, first_k + lane_k);
  if (pass.down) {
    if (first_k + k_stride < p.inputs) reader.prefetch(first_k + k_stride + lane_k);
    wait_for_previous_kernel();
  }

  while (item < items) {
    const auto current = work;
    const auto tile = tile_of(current);
    unsigned in[kOctets];  // the lane's row of the input
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const unsigned slot = sorted.slot(work.first_row + min(8 * octet + lane_line(), work.rows - 1));
      in[octet] = pass.down ? slot : slot / pass.routing.top_k;
    }
    T bias{};
    if (p.bias && threadIdx.x < kOutputs) {
      const int part = p.paired() ? 2 * tile.expert + threadIdx.x / tile.kHalf : tile.expert;
      bias = static_cast<const T*>(p.bias)[int64_t{part} * p.outputs + min(tile.output(p, threadIdx.x), p.outputs - 1)];
    }

    float sums[kOctets][kOutputs / 16][4] = {};
#pragma unroll 1
    for (int k = first_k;;) {
      uint4 x[kOctets][Reader::kVectors];
#pragma unroll
      for (int i = 0; i < kOctets * Reader::kVectors; ++i) {
        const int octet = i / Reader::kVectors, v = i % Reader::kVectors;
        const int run = 8 * v / kRun * 4 * kRun;
        const bool real = 8 * octet + lane_line() < work.rows && k + lane_k + run < p.inputs;
        x[octet][v] = load_or_zeros(
            ptx::offset_by(static_cast<const T*>(pass.in) + (k + lane_k), in[octet], sizeof(T) * p.inputs) +
                (run + 8 * v % kRun),
            real);
      }
      __syncwarp();  // or ptxas moves some of the loads behind the first products, which doubles the wait
      Reader::multiply(p, weights, x, sums);
      if ((k += k_stride) >= p.inputs) break;
      weights = reader.load(p, k + lane_k);
    }
    if ((item += blocks) < items) {
      work = sorted.work(item, pass.tiles);
      reader = Reader(p, tile_of(work));
      weights = reader.load(p, first_k + lane_k);
    }

    __syncthreads();  // the tile before has been read
    if (threadIdx.x < kOutputs) partials.bias[threadIdx.x] = to_float(bias);
#pragma unroll
    for (int i = 0; i < kOctets * kOutputs / 4; ++i) {
      const int octet = i / (kOutputs / 4), m = i / 4 % (kOutputs / 16), h = i / 2 % 2, c = i % 2;
      partials.sums[warp][8 * octet + 2 * lane_quarter() + c][Reader::column(m, h)] = sums[octet][m][2 * h + c];
    }
    __syncthreads();
    finish<Reader>(pass, sorted, current, tile, partials);
  }
}

constexpr int kSumThreads = 128, kSumColumns = 4 * kSumThreads;

// A block adds up some columns of one token. It reads the routing while the down pass still runs.
template <class T>
__global__ void weighted_sum(const Routing routing, const float* rows, T* out, int hidden) {
  __shared__ float weights[kMaxSlots];
  __shared__ bool kept[kMaxSlots];
  const int token = blockIdx.y, column = blockIdx.x * kSumColumns + 4 * threadIdx.x;
  for (int k = threadIdx.x; k < routing.top_k; k += kSumThreads) {
    kept[k] = expert_of(routing, token, k) >= 0;
    weights[k] = load_float<float>(routing.expert_weights, token, k);
  }
  __syncthreads();
  follow_previous_kernel();
  if (column >= hidden) return;

  constexpr int kInFlight = 8;
  float sums[4] = {};
  for (int first = 0; first < routing.top_k; first += kInFlight) {
    float4 terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t slot = token * routing.top_k + min(first + i, routing.top_k - 1);
      terms[i] = __ldcg(reinterpret_cast<const float4*>(rows + slot * hidden + column));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= routing.top_k || !kept[first + i]) continue;
      const float weight = weights[first + i];
      sums[0] += weight * terms[i].x, sums[1] += weight * terms[i].y;
      sums[2] += weight * terms[i].z, sums[3] += weight * terms[i].w;
    }
  }
  Pack<T, 4> rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i) rounded.values[i] = from_float<T>(sums[i]);
  *reinterpret_cast<Pack<T, 4>*>(out + int64_t{token} * hidden + column) = rounded;
}

template <class Reader, int kOctets>
void launch_pass(Pass pass, cudaStream_t stream) {
  constexpr int kBatch = 8 * kOctets;
  pass.tiles = ceil_div(pass.projection.outputs, Tile<Reader::kOutputs>::span(pass.projection));
  const unsigned blocks = sm_budget() * blocks_per_sm(kOctets);
  const size_t shared_bytes = sizeof(Partials<Reader::kOutputs, kBatch>) + SortedSlots<kBatch>::bytes(pass.routing);
  launch(project<Reader, kOctets>, {blocks, kThreads, shared_bytes, stream, Start::kEarly}, pass);
}

template <class T>
void run_pass(Pass pass, cudaStream_t stream) {
  const auto run = [&](auto tag) {
    using Reader = typename decltype(tag)::type;
    const Routing& routing = pass.routing;
    // A second octet costs a third of the blocks. Only unpacking needs them all, to hide its arithmetic.
    const bool crowded =
        routing.tokens > 8 && (pass.projection.format == Format::kDense || routing.slots() > 6 * routing.experts);
    crowded ? launch_pass<Reader, 2>(pass, stream) : launch_pass<Reader, 1>(pass, stream);
  };
  const Format format = pass.projection.format;
  if (format != Format::kDense) return visit_packed(format, [&](auto known) { run(Tag<PackedReader<known>>{}); });
  pass.projection.column_major ? run(Tag<ColumnMajorReader<T>>{}) : run(Tag<RowMajorReader<T>>{});
}

}  // namespace

void stream_experts(const Layer& layer, const Routing& routing, const void* x, void* scratch, void* out,
                    cudaStream_t stream) {
  const int hidden = layer.down.outputs;
  float* const rows = static_cast<float*>(scratch);
  void* const activated = rows + int64_t{routing.slots()} * hidden;
  visit<bfloat16, float16>(layer.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    run_pass<T>({layer.up, routing, x, activated, false}, stream);
    run_pass<T>({layer.down, routing, activated, rows, true}, stream);
    const dim3 grid(ceil_div(hidden, kSumColumns), routing.tokens);
    launch(weighted_sum<T>, {grid, kSumThreads, 0, stream, Start::kEarly}, routing, rows, static_cast<T*>(out), hidden);
  });
}

}  // namespace megablocks::decode
