// Element types at run time, and the way from one to a template argument.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

struct __half;
struct __nv_bfloat16;

namespace megablocks {

using float16 = __half;
using bfloat16 = __nv_bfloat16;

enum class Dtype { kUInt8, kInt8, kInt16, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64, kE4m3, kE8m0 };

constexpr const char* name_of(Dtype dtype) {
  constexpr const char* kNames[] = {"uint8",    "int8",    "int16",   "int32",         "int64",         "float16",
                                    "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e8m0fnu"};
  return kNames[static_cast<int>(dtype)];
}

constexpr int size_of(Dtype dtype) {
  constexpr int kBytes[] = {1, 1, 2, 4, 8, 2, 2, 4, 8, 1, 1};
  return kBytes[static_cast<int>(dtype)];
}

template <class T>
constexpr Dtype dtype_of() {
  if constexpr (std::is_same_v<T, uint8_t>) return Dtype::kUInt8;
  else if constexpr (std::is_same_v<T, int8_t>) return Dtype::kInt8;
  else if constexpr (std::is_same_v<T, int16_t>) return Dtype::kInt16;
  else if constexpr (std::is_same_v<T, int32_t>) return Dtype::kInt32;
  else if constexpr (std::is_same_v<T, int64_t>) return Dtype::kInt64;
  else if constexpr (std::is_same_v<T, float16>) return Dtype::kFloat16;
  else if constexpr (std::is_same_v<T, bfloat16>) return Dtype::kBFloat16;
  else if constexpr (std::is_same_v<T, float>) return Dtype::kFloat32;
  else {
    static_assert(std::is_same_v<T, double>, "no Dtype for this type");
    return Dtype::kFloat64;
  }
}

template <class T>
struct Tag {
  using type = T;
};

// Calls `body(Tag<T>{})` for the one of `Types` that `dtype` names:
//   visit<float16, bfloat16>(dtype, [&](auto tag) { using T = typename decltype(tag)::type; ... });
template <class... Types, class Body>
void visit(Dtype dtype, Body&& body) {
  if (((dtype == dtype_of<Types>() && (body(Tag<Types>{}), true)) || ...)) return;
  std::string expected;
  ((expected += (expected.empty() ? "" : " or "), expected += name_of(dtype_of<Types>())), ...);
  throw std::invalid_argument("expected dtype " + expected + ", got " + name_of(dtype));
}

}  // namespace megablocks
