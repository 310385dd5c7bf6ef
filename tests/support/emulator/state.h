// The model's state: one Cta per running block, in a buffer that the launch provides.
#pragma once
#include <stdint.h>

namespace sm100 {

constexpr uint32_t kLanes = 128, kColumns = 512;
constexpr uint32_t kEngineWarps = 4;  // extra warps per CTA that play the tensor core
constexpr uint32_t kQueues = 8;       // threads of a CTA that may issue products
constexpr uint32_t kSlots = 128;      // the most Ctas in a buffer
constexpr uint32_t kQueueSlots = 64, kPendingStores = 32;

// Mirrored by Schedule in __init__.py, which explains the fields.
struct Schedule {
  uint32_t slow_warps, stall_us, timeout_ms, drop_line, reorder;
};

enum Op : uint32_t { kMmaSmemA, kMmaTmemA, kMmaBytes, kMmaScaled, kCommit };

struct Command {
  uint32_t published;  // sequence number + 1
  uint32_t finished;   // running count of engine warps that are done with this slot
  uint32_t op, line;
  uint32_t target;  // accumulator address, or the mbarrier of a commit
  uint32_t idesc;   // instruction descriptor, or the CTA mask of a commit
  uint32_t accumulate;
  uint32_t a_scales, b_scales;  // in tensor memory
  uint64_t a, b;
};

// One thread's commands.
struct Queue {
  uint32_t owner;  // its index + 1
  uint32_t issued;
  uint32_t oldest[kEngineWarps];  // for each engine warp: the first command that it has not run ...
  uint32_t done[kEngineWarps];    // ... and bit i for having run the i-th after that
  Command slots[kQueueSlots];
};

struct Region {
  uint32_t taddr, lanes, columns;
};

// Zeroed on entry.
struct Control {
  uint64_t deadline;
  uint32_t exited, engines_done, cluster_arrivals;
  uint32_t allocated, freed;  // one bit per 32 columns
  uint32_t relinquished;
  Queue queues[kQueues];
  uint32_t pending_count[32];  // per warp: stores that tcgen05.wait::st has not yet landed
  Region pending[32][kPendingStores];
};

struct alignas(128) Cta {
  // Tensor memory, NaN at launch. Column-major, so that a warp's access to 32 lanes is coalesced.
  uint32_t cell[kColumns][kLanes], deferred[kColumns][kLanes];
  Control control;
  Schedule schedule;
  uint32_t threads;  // the kernel's own block size
  uint32_t slot;     // in the buffer
};

static_assert(sizeof(Cta) <= 560 * 1024, "update _CTA_BYTES in __init__.py");

}  // namespace sm100
