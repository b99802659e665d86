// What the kernels need to know about an activation. backend/activation.py has the same numbering.
#pragma once

namespace megablocks {

enum class Function : int { kIdentity, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kClampedSwiglu, kClampedSilu };

// Where the gate lies among the columns of the pre-activation.
enum class Gate : int { kNone, kConcatenated, kInterleaved };

struct Activation {
  Function function;
  Gate gate;
  float alpha, limit;  // for the clamped functions
};

}  // namespace megablocks
