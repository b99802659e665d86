// The order of the tiles. Tiles 2i and 2i + 1 go to the two CTAs of one cluster.
#pragma once

#include "grouped_gemm/problem.h"

namespace megablocks::gemm {

// The most M blocks in a band. 16 x 8 tiles are a square of 2,048, which is the least that a wave of 132 can read.
inline constexpr int kBand = 16;

// Tile `index` of an expert's grid, as (M block, N block). The grid is cut into bands of M blocks, so that the tiles
// in flight share operands in L2, and the path snakes through each band. Neighbours on it therefore have the same
// N block, and can share B, everywhere but at the turns of an odd band.
__device__ inline int2 place_in_grid(unsigned index, unsigned m_blocks, unsigned n_blocks) {
  const unsigned bands = (m_blocks - 1) / kBand + 1;
  const unsigned band_height = ((m_blocks - 1) / bands + 2) & ~1u;
  const unsigned band = index / (band_height * n_blocks), top = band * band_height;
  const unsigned height = m_blocks - top < band_height ? m_blocks - top : band_height;
  const unsigned within = index - top * n_blocks, n = within / height, m = within - n * height;
  return {int(top + (n % 2 ? height - 1 - m : m)), int(band % 2 ? n_blocks - 1 - n : n)};
}

// Finds tiles by ascending index, as one warp. It walks a list of candidates 32 at a time, one to a lane.
//
// In the row forms the candidates are the experts. A weight gradient's tile costs as much as its group is long, and the
// long ones must go first; so there the experts are listed once for each class of size, and count only in their own.
//
// A thin product over gathered rows waits for nothing but them. There the experts are listed in several rounds, each
// for the next share of its tiles. A round then reads only a share of the tokens, or of their columns, which L2 can
// hold.
template <Form kForm>
class Schedule {
 public:
  __device__ Schedule(const Shape& shape, const Pieces& pieces)
      : shape_(shape), pieces_(pieces), n_blocks_(shape.n.blocks()) {
    if constexpr (kByClass) log_mean_ = __log2f(float(shape.offsets[shape.experts]) / shape.experts);
  }

  __device__ Tile find(int index) {
    while (index >= window_end_) {
      if (next_class_ == (by_class() ? kClasses : shape_.rounds)) return Tile{-1};
      advance();
    }
    const int owner = __ffs(__ballot_sync(~0u, index < end_)) - 1;
    const int count = __shfl_sync(~0u, count_, owner), first = __shfl_sync(~0u, end_, owner) - count;
    int start = __shfl_sync(~0u, start_, owner), rows = __shfl_sync(~0u, rows_, owner);
    const int m_extent = kByClass ? shape_.m : rows, m_blocks = blocks_of(m_extent);

    // An expert that starts in the middle of a cluster puts its last tile there, so that its pairs stay pairs.
    int local = index - first - first % 2;
    if (local < 0) local = count - 1;
    if (shape_.rounds > 1) local += tiles_before(rows, class_);
    Tile tile{__shfl_sync(~0u, expert_, owner)};
    if (const int pieces = kByClass ? pieces_.in_group(rows) : 1; pieces > 1) {
      const int piece = local / pieces_.tiles, steps = (rows + kBox - 1) / kBox,
                begin = kBox * (steps * piece / pieces);
      local %= pieces_.tiles;
      tile.set_cut(piece, pieces, start / pieces_.least * pieces_.tiles + local);
      start += begin, rows = min(rows, kBox * (steps * (piece + 1) / pieces)) - begin;
    }
    const bool filler = local == m_blocks * n_blocks_;
    const int2 place = place_in_grid(local - filler, m_blocks, n_blocks_);

    tile.m = place.x * kTileM + (kByClass ? 0 : start);
    tile.rows = filler ? 0 : min(kTileM, m_extent - place.x * kTileM);
    tile.block = place.y;
    tile.boxes = shape_.n.boxes(place.y);
    // An empty group takes one step over zeros, which gives its gradient.
    tile.steps = kByClass ? max(1, (rows + kBox - 1) / kBox) : shape_.steps;
    tile.k = start;
    tile.skip = tile.steps * kBox - rows;
    return tile;
  }

 private:
  static constexpr bool kByClass = kForm == Form::kWeightGrad;
  static constexpr int kClasses = 10;  // half an octave each, from four times the mean size down

  __device__ static int blocks_of(int extent) { return (extent + kTileM - 1) / kTileM; }

  __device__ bool by_class() const { return kByClass && shape_.rounds == 1; }

  __device__ int tiles_before(int rows, unsigned round) const {
    return kByClass ? pieces_.tiles / 2 * round / shape_.rounds * 2 : blocks_of(rows) * round / shape_.rounds;
  }

  __device__ int tiles_of(int rows) const {
    if (shape_.rounds > 1) return tiles_before(rows, class_ + 1) - tiles_before(rows, class_);
    if constexpr (!kByClass) return blocks_of(rows) * n_blocks_;
    const int pieces = pieces_.in_group(rows);
    const int size_class = fmaxf(0.f, fminf(kClasses - 1, 2.f * (log_mean_ + 2.f - __log2f(__fdividef(rows, pieces)))));
    // Even, with a filler if need be: the two tiles of a cluster must take the same number of steps.
    return size_class == class_ ? pieces * pieces_.tiles : 0;
  }

  __device__ void advance() {
    const int lane = threadIdx.x % 32;
    expert_ = next_expert_ + lane;
    count_ = 0, class_ = next_class_;
    if (expert_ < shape_.experts) {
      start_ = shape_.offsets[expert_];
      rows_ = shape_.offsets[expert_ + 1] - start_;
      count_ = tiles_of(rows_);
    }
    end_ = count_;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0u, end_, distance);
      if (lane >= distance) end_ += before;
    }
    end_ += window_end_;
    window_end_ = __shfl_sync(~0u, end_, 31);
    next_expert_ += 32;
    if (next_expert_ >= shape_.experts) next_expert_ = 0, ++next_class_;
  }

  const Shape& shape_;
  const Pieces& pieces_;
  const int n_blocks_;
  float log_mean_ = 0.f;
  int next_expert_ = 0, class_ = 0, next_class_ = 0, window_end_ = 0;  // a round counts as a class
  int expert_ = 0, start_ = 0, rows_ = 0, count_ = 0, end_ = 0;  // this lane's candidate; its tiles stop before end_
};

}  // namespace megablocks::gemm
