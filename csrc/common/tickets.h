// Two counters for the blocks of a launch to draw numbers from. They are zero before it, and it must leave them so.
#pragma once

#include <cuda_runtime.h>

namespace megablocks {

// Launches on one stream follow each other, so they can share counters. A captured graph may be replayed on any
// stream, so each capture gets its own. Null once 65,536 have been given out on a device: a kernel then does
// without, and gives the same results more slowly.
unsigned* tickets_for(cudaStream_t stream);

}  // namespace megablocks
