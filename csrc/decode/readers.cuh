// For each storage of the weights, how a warp takes them from global memory into `mma`, with no stop in between.
//
// The weights are the 16 x 16 operand, and 8 slots the 16 x 8 one. Lane (line, quarter) = (lane / 4, lane % 4) supplies
// outputs `line` and `line + 8` of the first and slot `line` of the second. A sum does not care about its order, so a
// lane takes whichever inputs its 16-byte loads bring, as long as it takes the same ones from both operands.
//
// A reader covers a tile of `kOutputs` outputs in two halves. In one step a lane takes `kVectors` times 8 inputs from
// its `k` on, in runs of `kRun` that alternate between the four quarters. Past an edge a reader takes the last output
// or the last inputs again: the former are not stored, and the latter meet zeros.
#pragma once

#include "common/numeric.cuh"
#include "operands.h"
#include "packed/codecs.cuh"
#include "ptx/copy.cuh"

namespace megablocks::decode {

__device__ __forceinline__ int lane_line() { return threadIdx.x % kWarpSize / 4; }
__device__ __forceinline__ int lane_quarter() { return threadIdx.x % 4; }

__device__ __forceinline__ uint4 load_once(const void* address) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// Without a branch. The load is coherent, since the kernel that writes the operand may still run when this one starts.
__device__ __forceinline__ uint4 load_or_zeros(const void* address, bool real) {
  uint4 v{};
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n@p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(address), "r"(uint32_t{real}));
  return v;
}

// sums[2 * h + c] is output `line + 8 * h` of slot `2 * quarter + c`. `a` alternates between the lane's two outputs.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define MB_MMA(TYPE)                                                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                              \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                              \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                        \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float16>) MB_MMA("f16");
  else MB_MMA("bf16");
#undef MB_MMA
}

// Eight inputs each of the lane's two outputs, times the same eight of its slot.
template <class T>
__device__ __forceinline__ void mma_vectors(float (&sums)[4], uint4 first, uint4 second, uint4 x) {
  mma<T>(sums, {first.x, second.x, first.y, second.y}, x.x, x.y);
  mma<T>(sums, {first.z, second.z, first.w, second.w}, x.z, x.w);
}

// A tile's halves lie side by side, or with a concatenated gate at the same outputs of the two parts.
template <int kOutputs>
struct Tile {
  static constexpr int kHalf = kOutputs / 2;
  int expert, first;

  __host__ __device__ static int span(const Projection& p) { return p.paired() ? kHalf : kOutputs; }
  // Which output of its part the tile's `column` is.
  __device__ int output(const Projection& p, int column) const {
    return first + (p.paired() ? column % kHalf : column);
  }
};

// Four lanes read 64 bytes of a row, twice over.
template <class T>
class RowMajorReader {
 public:
  using Element = T;
  static constexpr int kOutputs = 32, kRun = 8, kVectors = 2;
  static constexpr float kFactor = 1.f;
  struct Loaded {
    uint4 vectors[4][kVectors];
  };

  // Where `sums[m][2 * h]` lies in the tile.
  __device__ static int column(int m, int h) { return 16 * m + 8 * h + lane_line(); }

  __device__ RowMajorReader(const Projection& p, Tile<kOutputs> tile) : last_(p.inputs - 8) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int output = min(tile.output(p, column(i / 2, i % 2)), p.outputs - 1);
      rows_[i] = static_cast<const T*>(p.parts[i / 2].values) + tile.expert * p.parts[0].expert_stride +
                 output * p.parts[0].pitch;
    }
  }

  __device__ Loaded load(const Projection& p, int k) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) loaded.vectors[i][v] = load_once(address(i, k + 32 * v));
    }
    return loaded;
  }

  __device__ void prefetch(int k) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::prefetch_l2(address(i, k + 8 * lane_quarter()));
  }

  template <int kOctets>
  __device__ static void multiply(const Projection&, const Loaded& w, const uint4 (&x)[kOctets][kVectors],
                                  float (&sums)[kOctets][2][4]) {
#pragma unroll
    for (int i = 0; i < 2 * kVectors * kOctets; ++i) {
      const int octet = i % kOctets, v = i / kOctets % kVectors, m = i / kOctets / kVectors;
      mma_vectors<T>(sums[octet][m], w.vectors[2 * m][v], w.vectors[2 * m + 1][v], x[octet][v]);
    }
  }

 private:
  __device__ const T* address(int i, int k) const { return ptx::offset_by(rows_[i], min(k, last_), sizeof(T)); }

  const T* rows_[4];
  int last_;
};

// A lane reads 8 inputs x 8 outputs and transposes them. Eight lanes make 128 bytes of a column.
template <class T>
class ColumnMajorReader {
 public:
  using Element = T;
  static constexpr int kOutputs = 64, kRun = 8, kVectors = 1;
  static constexpr float kFactor = 1.f;
  struct Loaded {
    uint4 vectors[8];
  };

  __device__ static int column(int m, int h) { return 8 * lane_line() + 2 * m + h; }

  __device__ ColumnMajorReader(const Projection& p, Tile<kOutputs> tile)
      : pitch_bytes_(2 * p.parts[0].pitch), last_(p.inputs - 8) {
    const int output = min(tile.output(p, column(0, 0)), p.outputs - 8);
    top_ = static_cast<const T*>(lane_line() < 4 ? p.parts[0].values : p.parts[1].values) +
           tile.expert * p.parts[0].expert_stride + output;
  }

  __device__ Loaded load(const Projection& p, int k) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 8; ++i) loaded.vectors[i] = load_once(address(k, i));
    return loaded;
  }

  __device__ void prefetch(int k) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) ptx::prefetch_l2(address(k, i + lane_line() % 2));
  }

  template <int kOctets>
  __device__ static void multiply(const Projection&, const Loaded& w, const uint4 (&x)[kOctets][kVectors],
                                  float (&sums)[kOctets][4][4]) {
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const auto transposed = [&](uint32_t halves) {
        const auto pair = [&](int i) {
          return __byte_perm(word_of(w.vectors[i], m), word_of(w.vectors[i + 1], m), halves);
        };
        return uint4{pair(0), pair(2), pair(4), pair(6)};
      };
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        mma_vectors<T>(sums[octet][m], transposed(0x5410), transposed(0x7632), x[octet][0]);
      }
    }
  }

 private:
  __device__ const T* address(int k, int i) const { return ptx::offset_by(top_, min(k, last_) + i, pitch_bytes_); }

  const T* top_;
  uint32_t pitch_bytes_;
  int last_;
};

// A lane reads 16 bytes of each of four rows, and the scale that they share.
template <Format kFormat>
class PackedReader {
  using Codec = megablocks::Codec<kFormat>;

 public:
  using Element = bfloat16;
  static constexpr int kOutputs = 32, kRun = 128 / bits_of(kFormat), kVectors = kRun / 8;
  static constexpr float kFactor = kFormat == Format::kFp8 ? 0x1p56f : Codec::kShortfall;
  struct Loaded {
    uint4 runs[4];
    uint32_t scales[2][2];
  };

  __device__ static int column(int m, int h) { return RowMajorReader<Element>::column(m, h); }

  __device__ PackedReader(const Projection& p, Tile<kOutputs> tile) : expert_(tile.expert) {
#pragma unroll
    for (int m = 0; m < 2; ++m) outputs_[m] = tile.output(p, column(m, 0));
  }

  __device__ Loaded load(const Projection& p, int k) const {
    const uint32_t pitch = uint32_t(p.inputs) / kRun, top = expert_ * uint32_t(p.parts[0].expert_stride / kRun);
    Loaded loaded;
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const Weights::Part& part = p.parts[m];
      uint32_t scales[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int output = min(outputs_[m] + 8 * h, p.outputs - 1);
        const uint32_t run = top + output * pitch + min(uint32_t(k) / kRun, pitch - 1);
        loaded.runs[2 * m + h] = load_once(static_cast<const uint4*>(part.values) + run);
        scales[h] = p.scaling.index(expert_, part.first_output + output, min(k, p.inputs - 1));
      }
      load_scales(Codec::scale_type(p.scaling), part.scales, scales, loaded.scales[m]);
    }
    return loaded;
  }

  // Measured: here a prefetch delays the end of the up pass by more than it saves.
  __device__ void prefetch(int) const {}

  template <int kOctets>
  __device__ static void multiply(const Projection& p, const Loaded& w, const uint4 (&x)[kOctets][kVectors],
                                  float (&sums)[kOctets][2][4]) {
    const ScaleType type = Codec::scale_type(p.scaling);
    if constexpr (kFormat == Format::kFp8) multiply_bytes(type, w, x, sums);
    else multiply_nibbles(type, w, x, sums);
  }

 private:
  template <int kOctets>
  __device__ __forceinline__ static void multiply_nibbles(ScaleType type, const Loaded& w,
                                                          const uint4 (&x)[kOctets][kVectors],
                                                          float (&sums)[kOctets][2][4]) {
    const typename Codec::Factors factors[] = {Codec::factors(type, w.scales[0][0], w.scales[0][1]),
                                               Codec::factors(type, w.scales[1][0], w.scales[1][1])};
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const int m = i % 2, v = i / 2;
      const auto unpacked = [&](int h) {
        return unpack_strided<Codec>(word_of(w.runs[2 * m + h], v), factors[m].only(h));
      };
      const uint4 first = unpacked(0), second = unpacked(1);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        mma_vectors<Element>(sums[octet][m], first, second, to_strided(x[octet][v]));
      }
    }
  }

  // A row has one scale for the warp's whole step, which can therefore wait for the sums. The values stay 2^120 too
  // small, and the inputs are lifted by 2^64 so that the products do not underflow.
  template <int kOctets>
  __device__ __forceinline__ static void multiply_bytes(ScaleType type, const Loaded& w,
                                                        const uint4 (&x)[kOctets][kVectors],
                                                        float (&sums)[kOctets][2][4]) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      float unscaled[kOctets][4] = {};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const auto unpacked = [&](int h) {
          const uint4& run = w.runs[2 * m + h];
          const uint2 bytes = v ? uint2{run.z, run.w} : uint2{run.x, run.y};
          return uint4{Codec::tiny_pair(bytes, 0, 1), Codec::tiny_pair(bytes, 2, 3), Codec::tiny_pair(bytes, 4, 5),
                       Codec::tiny_pair(bytes, 6, 7)};
        };
        const auto lifted = [](uint32_t pair) { return as_bits(__hmul2(as_pair(pair), as_pair(0x5f805f80))); };
        const uint4 first = unpacked(0), second = unpacked(1);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const auto [a, b, c, d] = x[octet][v];
          mma_vectors<Element>(unscaled[octet], first, second, {lifted(a), lifted(b), lifted(c), lifted(d)});
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i)
        sums[i / 4][m][i % 4] += unscaled[i / 4][i % 4] * scale_value(type, w.scales[m][i / 2 % 2]);
    }
  }

  uint32_t expert_;
  int outputs_[2];
};

}  // namespace megablocks::decode
