// A bias's gradient, as a by-product of the weight gradient: each group's sum over the rows of one operand.
//
// That operand passes through shared memory anyway, where consumer warps add it up while the tensor cores work on it.
// A whole box would hold a warp up for longer than a step. So the tiles that load the same boxes share them out, in
// strips of as few chunks as will do. Only the first warpgroup takes any, since the second may sit a tile out.
#pragma once

#include "grouped_gemm/drain.cuh"

namespace megablocks::gemm {

// Lives for one tile. Each chunk of the warp's strip has a team of lanes, which take its lines in turn. No branch here
// may depend on the lane: the compiler would move the main loop's counters out of the uniform registers.
template <class T>
class OperandSums {
 public:
  __device__ OperandSums(const Problem& problem, const Tile& tile, int warp)
      : wanted_(problem.sums), shape_(problem.shape), tile_(tile) {
    if (!wanted_.out || warp >= 4) return;
    strip_ = (4 * (wanted_.of_a ? tile.block : tile.m / kTileM) + warp) * wanted_.strip_chunks;
    active_ = wanted_.of_a ? strip_ < tile.rows / 8 : strip_ < 8 * tile.boxes;
    if (active_) load_weights(0);
  }

  __device__ void add(Shared shared, int stage, int step) {
    if (!active_) return;
    const uint32_t box = wanted_.of_a ? shared.a(stage, strip_ / 8) : shared.b(stage, strip_ / 8);
#pragma unroll 1
    for (int first = 0; first < 32; first += wanted_.team) {
      const unsigned line = first + member();
      const uint32_t address = box + swizzled(line, chunk());
      const uint4 vectors[] = {ptx::load_shared16(address), ptx::load_shared16(address + kBoxBytes / 2)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float weight = __shfl_sync(~0u, weights_[half], line);
        float values[8];
        widen_vector<T>(vectors[half], values);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums_[j] = fmaf(weight, values[j], sums_[j]);
      }
    }
    if (step + 1 < tile_.steps) load_weights(step + 1);
    __syncwarp();  // before two of the lanes release the stage for all. The loop has used what it loaded
  }

  __device__ void store() {
    if (!active_) return;
#pragma unroll 1
    for (int distance = 1; distance < wanted_.team; distance *= 2) {
#pragma unroll
      for (float& sum : sums_) sum += __shfl_xor_sync(~0u, sum, distance);
    }
    const Columns n = wanted_.of_a ? Columns{shape_.m, false} : shape_.n;
    const int box = strip_ / 8;
    const int column = (wanted_.of_a ? tile_.m + box * kBox : n.first(tile_.block, box)) + 8 * chunk();
    const int64_t row = (tile_.expert << n.paired) + n.part(box);
    store_if(member() == 0 && column < n.extent, wanted_.out + (row * n.extent + column) / 8, round_vector<T>(sums_));
  }

 private:
  __device__ unsigned member() const { return threadIdx.x & (wanted_.team - 1); }
  __device__ unsigned chunk() const { return strip_ % 8 + threadIdx.x % 32 * wanted_.strip_chunks / 32; }

  // Lane l gets the weights of lines l and l + 32. Lines before the group are zeros, whatever their rows' weights.
  __device__ void load_weights(int step) {
    if (!wanted_.row_weights) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = step * kBox - tile_.skip + 32 * half + int(threadIdx.x % 32);  // within the group
      if (row >= 0) weights_[half] = __ldg(wanted_.row_weights + tile_.k + row);
    }
  }

  const Sums& wanted_;
  const Shape& shape_;
  const Tile& tile_;
  bool active_ = false;
  unsigned strip_ = 0;  // its first chunk, counted through the operand's boxes
  float weights_[2] = {1.f, 1.f};
  float sums_[8] = {};
};

}  // namespace megablocks::gemm
