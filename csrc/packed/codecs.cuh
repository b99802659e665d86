// Packed values to bfloat16 in registers, two at a time, straight from the checkpoints' layouts.
//
// Bits are moved to where they read as a tiny bfloat16, a fixed power of two below their value, zero and subnormals
// included. One multiplication by the `Factors` then undoes that and applies the scale. Where such a factor would
// overflow for ordinary scales it falls short by `kShortfall`, and the float32 sums make that up.
#pragma once

#include "packed/scales.cuh"

namespace megablocks {

// Like __byte_perm, but a selector of 8 or more fills its byte with the sign of byte selector - 8.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

__device__ __forceinline__ uint32_t word_of(const uint4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

using Pair = __nv_bfloat162;
__device__ __forceinline__ Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
__device__ __forceinline__ uint32_t as_bits(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }

// What multiplies the low and the high value of a pair: the sum of `kTerms` bfloat16 numbers.
template <int kTerms>
struct Factors {
  Pair terms[kTerms];

  __device__ static Factors of(float low, float high) {
    Factors f{{__floats2bfloat162_rn(low, high)}};
    if constexpr (kTerms > 1)
      f.terms[1] = __floats2bfloat162_rn(low - __low2float(f.terms[0]), high - __high2float(f.terms[0]));
    return f;
  }

  template <class Body>
  __device__ __forceinline__ Factors each(Body&& body) const {
    Factors f;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) f.terms[i] = body(terms[i]);
    return f;
  }

  // One of the two, for both values.
  __device__ __forceinline__ Factors only(int half) const {
    return each([&](Pair term) { return half ? __high2bfloat162(term) : __low2bfloat162(term); });
  }

  __device__ __forceinline__ uint32_t times(Pair values) const {
    const Pair last = __hmul2(values, terms[kTerms - 1]);
    return as_bits(kTerms > 1 ? __hfma2(values, terms[0], last) : last);
  }
};

// Each has `scale_type`, and `factors` from the bits of two scales.
//
// In those of four bits, `pair<kShift>` takes a code in each half, `kShift` bits up among zeros.
template <Format>
struct Codec;

// A code `s e e m` is placed as `s 000000ee m000000`, which is its value times 2^-126.
template <>
struct Codec<Format::kMxfp4> {
  using Factors = megablocks::Factors<1>;
  static constexpr float kShortfall = 0x1p64f;

  __device__ static ScaleType scale_type(const Scaling&) { return ScaleType::kExponent; }

  // 2^(scale - 127) * 2^126 / 2^64. A scale above 2^65, such as the format's NaN, gives no finite number.
  __device__ static Factors factors(ScaleType, uint32_t low, uint32_t high) {
    return {{as_pair(__vminu2((low + (high << 16) + 0x003e003e) << 7, 0x7fff7fff))}};
  }

  // The product lays two copies of a code side by side: one has `eem` in its place, and the other `s`.
  template <int kShift = 0>
  __device__ __forceinline__ static uint32_t pair(uint32_t codes, Factors factors) {
    return factors.times(as_pair((codes * (0x1040 >> kShift)) & 0x81c081c0));
  }
};

// A code n is the subnormal n * 2^-133 as it stands. An exact multiply-add makes that (n - 8) / 64.
template <>
struct Codec<Format::kInt4> {
  using Factors = megablocks::Factors<1>;
  static constexpr float kShortfall = 1.f;

  __device__ static ScaleType scale_type(const Scaling& scaling) { return scaling.type; }

  __device__ static Factors factors(ScaleType type, uint32_t low, uint32_t high) {
    return Factors::of(64.f * scale_value(type, low), 64.f * scale_value(type, high));
  }

  template <int kShift = 0>
  __device__ __forceinline__ static uint32_t pair(uint32_t codes, Factors factors) {
    constexpr uint32_t kLifts = (254u - kShift) * 0x00800080, kMinusEighth = 0xbe00be00;
    return factors.times(__hfma2(as_pair(codes), as_pair(kLifts), as_pair(kMinusEighth)));
  }
};

// A code `s eeee mmm` is placed as `s 0000eeee mmm0000`, which is its value times 2^-120. The code of NaN reads as 480.
// A scale may cover a whole expert, so its rounding would not average out: it is kept in two terms.
template <>
struct Codec<Format::kFp8> {
  using Factors = megablocks::Factors<2>;
  static constexpr float kShortfall = 0x1p24f;

  __device__ static ScaleType scale_type(const Scaling& scaling) { return scaling.type; }

  __device__ static Factors factors(ScaleType type, uint32_t low, uint32_t high) {
    return Factors::of(0x1p96f * scale_value(type, low), 0x1p96f * scale_value(type, high));
  }

  // Bytes `low` and `high` of the eight in two words.
  __device__ __forceinline__ static uint32_t tiny_pair(uint2 words, uint32_t low, uint32_t high) {
    return permute(words.x, words.y, 0x8080 + 0x11 * low + 0x1100 * high) * 16 & 0x87f087f0;
  }

  __device__ __forceinline__ static uint32_t pair(uint2 words, uint32_t low, uint32_t high, Factors factors) {
    return factors.times(as_pair(tiny_pair(words, low, high)));
  }
};

// The eight values of a word, at four bits each, in 17 instructions. Pair i holds values i and i + 4.
template <class Codec>
__device__ __forceinline__ uint4 unpack_strided(uint32_t word, typename Codec::Factors f) {
  return {Codec::pair(word & 0x000f000f, f), Codec::template pair<4>(word & 0x00f000f0, f),
          Codec::pair(word >> 8 & 0x000f000f, f), Codec::template pair<4>(word >> 8 & 0x00f000f0, f)};
}

// Eight 16-bit values into that order, and back.
__device__ __forceinline__ uint4 to_strided(uint4 v) {
  return {permute(v.x, v.z, 0x5410), permute(v.x, v.z, 0x7632), permute(v.y, v.w, 0x5410), permute(v.y, v.w, 0x7632)};
}

__device__ __forceinline__ uint4 from_strided(uint4 v) {
  return {permute(v.x, v.y, 0x5410), permute(v.z, v.w, 0x5410), permute(v.x, v.y, 0x7632), permute(v.z, v.w, 0x7632)};
}

}  // namespace megablocks
