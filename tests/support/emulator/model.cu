// Software tcgen05 for SM90: cta_group::1, in 16 bits, e4m3 and NVFP4. See rewrite.py.
//
// Four extra warps per CTA play the tensor core. tcgen05.mma and tcgen05.commit only append to
// their thread's queue, so they stay asynchronous, and a commit says nothing of other threads'
// products. Engine warp w owns tensor-memory lanes 32w..32w+31 and reads the queues at its own
// pace. Whatever is not modelled traps rather than guesses.
//
// Every hook receives its block's state as an argument, so concurrent launches share nothing and
// the kernel keeps all of shared memory. `line` is always a line of the original PTX.
#include <cstdio>
#include <cuda/atomic>

#include "state.h"

using namespace sm100;

#define HOOK extern "C" __device__ __noinline__

extern __shared__ char sm100_smem[];

namespace {

constexpr uint32_t kAll = ~0u, kNone = ~0u;
constexpr uint32_t kPoison = ~0u;     // NaN as f32, f16x2 and bf16x2
constexpr uint32_t kTensorCore = 31;  // its bit in Schedule::slow_warps
constexpr auto kAcquire = cuda::memory_order_acquire, kAcqRel = cuda::memory_order_acq_rel;
using Atomic = cuda::atomic_ref<uint32_t, cuda::thread_scope_block>;

__device__ uint32_t lane() { return threadIdx.x % 32; }
__device__ uint32_t warp() { return threadIdx.x / 32; }
__device__ uint32_t block() {
  return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
}
__device__ uint32_t acquire(uint32_t& word) { return Atomic(word).load(kAcquire); }
__device__ uint32_t bits(uint64_t x, int low, int count) {
  return (x >> low) & ((1u << count) - 1);
}

__device__ uint64_t now() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

__device__ uint32_t smem_bytes() {
  uint32_t size;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(size));
  return size;
}

__device__ void sleep_us(uint32_t us) {
  for (uint64_t end = now() + 1000ull * us; now() < end;) __nanosleep(1000);
}

__device__ uint32_t reporter = kNone;  // only the first block to fail prints

__device__ __noinline__ void fail(const char* what, uint32_t line, uint32_t detail) {
  if (lane() == __ffs(__activemask()) - 1) {
    const uint32_t first = atomicCAS(&reporter, kNone, block());
    if (first == kNone || first == block()) {
      printf("sm100 fault: %s (PTX line %u, block %u, warp %u, detail 0x%x)\n", what, line, block(),
             warp(), detail);
    }
  }
  sleep_us(20000);  // let the other stuck warps report too
  __trap();
}

__device__ void watchdog(const Cta& cta, const char* what, uint32_t line, uint32_t detail) {
  if (now() > cta.control.deadline) fail(what, line, detail);
}

__device__ void stall(const Cta& cta, uint32_t bit) {
  if (cta.schedule.slow_warps >> bit & 1) sleep_us(cta.schedule.stall_us);
}

// The 32-column allocation units that [column, column + count) touches.
__device__ uint32_t units(uint32_t column, uint32_t count) {
  return (2u << (column + count - 1) / 32) - (1u << column / 32);
}

__device__ void check_allocated(Cta& cta, uint32_t taddr, uint32_t count, uint32_t line) {
  const uint32_t column = taddr & 0xffff;
  if (column + count > kColumns) fail("outside tensor memory", line, taddr);
  const uint32_t missing = units(column, count) & ~acquire(cta.control.allocated);
  if (!missing) return;
  if (missing & ~acquire(cta.control.freed)) fail("unallocated tensor memory", line, taddr);
  fail("tensor memory used after dealloc", line, taddr);
}

// A warp reaches only its own quarter of the lanes, and all its threads name one address.
__device__ void check_access(Cta& cta, Region r, uint32_t line) {
  const uint32_t first = r.taddr >> 16;
  if (r.taddr != __shfl_sync(kAll, r.taddr, 0) || first / 32 != warp() % 4 || first % r.lanes) {
    fail("wrong tensor-memory lanes", line, r.taddr);
  }
  check_allocated(cta, r.taddr, r.columns, line);
}

__device__ void land_stores(Cta& cta) {
  Control& c = cta.control;
  __syncwarp();
  for (uint32_t i = 0; i < c.pending_count[warp()]; ++i) {
    const Region r = c.pending[warp()][i];
    const uint32_t row = (r.taddr >> 16) + lane(), first = r.taddr & 0xffff;
    if (lane() < r.lanes) {
      for (uint32_t j = first; j < first + r.columns; ++j) cta.cell[j][row] = cta.deferred[j][row];
    }
  }
  __syncwarp();
  c.pending_count[warp()] = 0;
  __syncwarp();
}

__device__ Queue& own_queue(Cta& cta, uint32_t line) {
  for (Queue& queue : cta.control.queues) {
    uint32_t owner = acquire(queue.owner);
    if (!owner && Atomic(queue.owner).compare_exchange_strong(owner, threadIdx.x + 1)) return queue;
    if (owner == threadIdx.x + 1) return queue;
  }
  fail("too many threads issue products", line, threadIdx.x);
  return cta.control.queues[0];
}

__device__ void enqueue(Cta& cta, Op op, uint32_t line, uint32_t target, uint32_t idesc,
                        uint32_t accumulate, uint64_t a, uint64_t b, uint32_t a_scales = 0,
                        uint32_t b_scales = 0) {
  Queue& queue = own_queue(cta, line);
  const uint32_t sequence = queue.issued++;
  Command& slot = queue.slots[sequence % kQueueSlots];
  while (acquire(slot.finished) != sequence / kQueueSlots * kEngineWarps) {
    watchdog(cta, "tensor-core queue timed out", line, sequence);
    __nanosleep(200);
  }
  slot.op = op, slot.line = line, slot.target = target, slot.idesc = idesc;
  slot.accumulate = accumulate, slot.a = a, slot.b = b;
  slot.a_scales = a_scales, slot.b_scales = b_scales;
  Atomic(slot.published).store(sequence + 1, cuda::memory_order_release);
}

// A matrix operand in shared memory, as a 64-bit descriptor describes it. Its elements have 16 bits,
// or are several narrower ones that are neighbours along K.
struct SmemOperand {
  uint32_t start, leading, stride, line;
  uint32_t log_width;  // bytes per row of the swizzle atom: 16 (no swizzle), 32, 64 or 128
  bool mn_major;

  __device__ SmemOperand(uint64_t desc, bool mn_major, uint32_t line)
      : start(bits(desc, 0, 14) * 16),
        leading(bits(desc, 16, 14) * 16),
        stride(bits(desc, 32, 14) * 16),
        line(line),
        log_width(bits(desc, 62, 2) ? 8 - bits(desc, 62, 2) : 4),
        mn_major(mn_major) {
    // Bits 46..61: version 1; no base offset, absolute leading address or 32-byte-atom swizzle.
    if (bits(desc, 46, 16) != 1) fail("bad shared-memory descriptor", line, desc >> 32);
  }

  __device__ uint32_t address(uint32_t row, uint32_t k) const {
    const uint32_t width = 1u << log_width;
    uint32_t at = start;
    if (width == 16) {
      at += row / 8 * stride + k / 8 * leading;
      at += mn_major ? k % 8 * 16 + row % 8 * 2 : row % 8 * 16 + k % 8 * 2;
    } else if (mn_major) {
      at += (2 * row >> log_width) * leading + (2 * row & (width - 1));
      at += k / 8 * stride + k % 8 * width;
    } else {
      at += row / 8 * stride + row % 8 * width + 2 * k;
    }
    return at ^ (at >> 3 & (width - 16));  // the swizzle acts on absolute address bits
  }

  __device__ uint32_t element(uint32_t row, uint32_t k) const {
    const uint32_t offset = address(row, k) - (__cvta_generic_to_shared(sm100_smem) & 0x3ffff);
    if (offset >= smem_bytes()) fail("operand outside shared memory", line, offset);
    return *reinterpret_cast<const uint16_t*>(sm100_smem + offset);
  }

  __device__ uint32_t pair(uint32_t row, uint32_t k) const {
    return element(row, k) | element(row, k + 1) << 16;
  }
};

#define MMA_SYNC(k, type)                                                   \
  asm volatile("mma.sync.aligned.m16n8k" k ".row.col.f32." type "." type    \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// This warp's quarter of D = A * B (+ D), over 32 bytes of K.
__device__ void execute_mma(Cta& cta, const Command& c, uint32_t quarter) {
  const uint32_t m = bits(c.idesc, 24, 5) * 16, n = bits(c.idesc, 17, 6) * 8;
  const uint32_t format = bits(c.idesc, 7, 3);  // 0 is f16 or e4m3, 1 is bf16
  const bool a_in_tmem = c.op == kMmaTmemA, a_mn_major = bits(c.idesc, 15, 1);
  constexpr uint32_t kModelled = 0x1f7f9fb0;  // formats, majors, N, M; not sparsity or negation
  const bool types_ok = bits(c.idesc, 4, 2) == 1 && format <= 1 && bits(c.idesc, 10, 3) == format;
  const bool shape_ok = (m == 64 || m == 128) && n > 0 && n <= 256;
  if (c.idesc & ~kModelled || !types_ok || !shape_ok || (a_in_tmem && (a_mn_major || m != 128))) {
    fail("bad instruction descriptor", c.line, c.idesc);
  }
  if (c.op == kMmaBytes && (format || bits(c.idesc, 15, 2))) {
    fail("of 8-bit operands only K-major e4m3 is modelled", c.line, c.idesc);
  }
  const uint32_t d_lane = c.target >> 16, d_column = c.target & 0xffff;
  if (d_lane != 0 && !(m == 64 && d_lane == 16)) fail("wrong accumulator lanes", c.line, c.target);
  check_allocated(cta, c.target, n, c.line);
  if (a_in_tmem) {
    if (c.a >> 16) fail("wrong operand lanes", c.line, c.a);
    check_allocated(cta, c.a, 8, c.line);
  }

  const SmemOperand b_smem(c.b, bits(c.idesc, 16, 1), c.line);
  const SmemOperand a_smem(a_in_tmem ? c.b : c.a, a_mn_major, c.line);
  const uint32_t group = lane() / 4, k = lane() % 4 * 2;
  // M = 128 fills all 32 lanes of each quarter, M = 64 only 16 of them.
  for (uint32_t tile = 0; tile < m / 4; tile += 16) {
    const uint32_t row = quarter * (m / 4) + tile + group;
    const uint32_t at = quarter * 32 + d_lane + tile + group;
    uint32_t a[4];
    for (uint32_t i = 0; i < 4; ++i) {
      a[i] = a_in_tmem ? cta.cell[c.a + k / 2 + i / 2 * 4][at + i % 2 * 8]
                       : a_smem.pair(row + i % 2 * 8, k + i / 2 * 8);
    }
    for (uint32_t j = 0; j < n; j += 8) {
      auto cell = [&](uint32_t i) -> uint32_t& {
        return cta.cell[d_column + j + k + i % 2][at + i / 2 * 8];
      };
      float d[4];
      for (uint32_t i = 0; i < 4; ++i) d[i] = c.accumulate ? __uint_as_float(cell(i)) : 0.f;
      const uint32_t b0 = b_smem.pair(j + group, k), b1 = b_smem.pair(j + group, k + 8);
      if (c.op == kMmaBytes) {
        MMA_SYNC("32", "e4m3");
      } else if (format) {
        MMA_SYNC("16", "bf16");
      } else {
        MMA_SYNC("16", "f16");
      }
      for (uint32_t i = 0; i < 4; ++i) cell(i) = __float_as_uint(d[i]);
    }
  }
}

// Two channels of an NVFP4 row, from a `byte` of its 32, as float16, in which they are exact.
__device__ uint32_t scaled_pair(Cta& cta, const SmemOperand& codes, uint32_t scales,
                                uint32_t quarter, uint32_t row, uint32_t byte) {
  const uint32_t scale = bits(cta.cell[scales + row / 32][32 * quarter + row % 32], byte & ~7, 8);
  if (scale >> 7) fail("a block scale has a sign", codes.line, scale);
  const uint32_t both = bits(codes.element(row, byte / 2), byte % 2 * 8, 8);
  uint32_t factors, result = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(factors) : "h"(uint16_t(scale * 0x101)));
  for (uint32_t i = 0; i < 2; ++i) {
    const uint32_t size = bits(both, 4 * i, 3), sign = bits(both, 4 * i + 3, 1);
    result |= (sign << 15 | (size < 2 ? size * 0x3800 : 0x3800 + (size << 9))) << 16 * i;
  }
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(result) : "r"(factors));
  return result;
}

// The same as execute_mma for kind::mxf4nvf4, with an e4m3 scale for each 16 of its 64 channels.
// A quarter reads the scales in its own lanes, so all four must hold them.
__device__ void execute_scaled_mma(Cta& cta, const Command& c, uint32_t quarter) {
  const uint32_t n = bits(c.idesc, 17, 6) * 8;
  if ((c.idesc & ~(63u << 17)) != 0x08000480 || n == 0 || n > 256) {  // M = 128, e2m1, K-major
    fail("bad instruction descriptor", c.line, c.idesc);
  }
  if ((c.target | c.a_scales | c.b_scales) >> 16) fail("wrong operand lanes", c.line, c.target);
  check_allocated(cta, c.target, n, c.line);
  check_allocated(cta, c.a_scales, 4, c.line);
  check_allocated(cta, c.b_scales, (n + 31) / 32, c.line);
  const SmemOperand left(c.a, false, c.line), right(c.b, false, c.line);
  const uint32_t group = lane() / 4, quad = lane() % 4;
  for (uint32_t row = 32 * quarter + group; row < 32 * quarter + 32; row += 16) {
    uint32_t blocks[4][4];
    for (uint32_t i = 0; i < 16; ++i) {
      blocks[i / 4][i % 4] =
          scaled_pair(cta, left, c.a_scales, quarter, row + i % 2 * 8, i / 2 * 4 + quad);
    }
    for (uint32_t j = 0; j < n; j += 8) {
      auto sum = [&](uint32_t i) -> uint32_t& {
        return cta.cell[c.target + j + 2 * quad + i % 2][row + i / 2 * 8];
      };
      float d[4];
      for (uint32_t i = 0; i < 4; ++i) d[i] = c.accumulate ? __uint_as_float(sum(i)) : 0.f;
      for (uint32_t block = 0; block < 4; ++block) {
        const uint32_t byte = 8 * block + quad, *a = blocks[block];
        const uint32_t b0 = scaled_pair(cta, right, c.b_scales, quarter, j + group, byte);
        const uint32_t b1 = scaled_pair(cta, right, c.b_scales, quarter, j + group, byte + 4);
        MMA_SYNC("16", "f16");
      }
      for (uint32_t i = 0; i < 4; ++i) sum(i) = __float_as_uint(d[i]);
    }
  }
}

__device__ void arrive(uint32_t barrier, uint32_t cta_mask) {
  if (!cta_mask) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
  }
  for (; cta_mask; cta_mask &= cta_mask - 1) {
    const uint32_t rank = __ffs(cta_mask) - 1;
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(barrier), "r"(rank));
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(remote)
                 : "memory");
  }
}

// PTX orders one thread's products only if they have the same accumulator and shape. Overwriting
// an earlier product's A is taken to wait too, as CUTLASS and FlashAttention-4 assume.
__device__ bool must_follow(const Command& later, const Command& earlier) {
  if (later.op == kCommit || earlier.op == kCommit) return later.op == kCommit;
  if (later.target == earlier.target && later.idesc >> 17 == earlier.idesc >> 17) return true;
  const uint32_t first = later.target & 0xffff, end = first + bits(later.idesc, 17, 6) * 8;
  return earlier.op == kMmaTmemA && earlier.a < end && first < earlier.a + 8;
}

// Which of a queue's next 32 commands an engine warp runs now, or kNone. When reordering, products
// start only once something waits for them, and then the latest that may go first does.
__device__ uint32_t choose(Queue& queue, uint32_t quarter, bool reorder, bool draining) {
  const uint32_t oldest = queue.oldest[quarter];
  const auto command = [&](uint32_t i) -> Command& {
    return queue.slots[(oldest + i) % kQueueSlots];
  };
  const uint32_t seen = __ballot_sync(kAll, acquire(command(lane()).published) == oldest + lane() + 1);
  const uint32_t waiting = seen & ~(seen + 1) & ~queue.done[quarter];
  __syncwarp();
  if (!reorder || !waiting) return waiting ? 0 : kNone;
  bool ready = waiting >> lane() & 1;
  const uint32_t commits = __ballot_sync(kAll, ready && command(lane()).op == kCommit);
  if (!commits && seen != kAll && !draining) return kNone;
  for (uint32_t i = lane(); ready && i--;) {
    ready = !(waiting >> i & 1) || !must_follow(command(lane()), command(i));
  }
  const uint32_t may_run = __ballot_sync(kAll, ready);
  return 31 - __clz(may_run & commits ? may_run & commits : may_run);
}

// Returns whether the command was a product.
__device__ bool run(Cta& cta, Queue& queue, uint32_t quarter, uint32_t chosen, bool in_batch) {
  Command& slot = queue.slots[(queue.oldest[quarter] + chosen) % kQueueSlots];
  const Command command = slot;
  if (command.op != kCommit) {
    if (!in_batch) stall(cta, kTensorCore);
    __syncwarp();
    if (command.op == kMmaScaled) {
      execute_scaled_mma(cta, command, quarter);
    } else {
      execute_mma(cta, command, quarter);
    }
  }
  __syncwarp();
  if (lane() == 0) {
    const uint64_t done = queue.done[quarter] | 1u << chosen;
    const uint32_t retired = __ffsll(~done) - 1;
    queue.oldest[quarter] += retired, queue.done[quarter] = done >> retired;
    const bool last = (Atomic(slot.finished).fetch_add(1, kAcqRel) + 1) % kEngineWarps == 0;
    if (last && command.op == kCommit) arrive(command.target, command.idesc);
  }
  __syncwarp();
  return command.op != kCommit;
}

__device__ void fill(void* memory, uint32_t bytes, uint32_t value) {
  for (uint32_t i = threadIdx.x; i < bytes / 4; i += blockDim.x) {
    static_cast<uint32_t*>(memory)[i] = value;
  }
}

__device__ uint32_t taken[kSlots];

// A grid may have more blocks than there are states, so a block waits for a free one.
__device__ uint32_t take_slot(uint32_t capacity) {
  volatile uint32_t& slot = *reinterpret_cast<uint32_t*>(sm100_smem);
  if (threadIdx.x == 0) {
    uint32_t tried = block() % capacity;
    while (atomicCAS(&taken[tried], 0, 1)) tried = (tried + 1) % capacity;
    __threadfence();
    slot = tried;
  }
  __syncthreads();
  const uint32_t mine = slot;
  __syncthreads();
  return mine;
}

}  // namespace

// Run by every thread first; returns the state that all other hooks take.
HOOK Cta* sm100_enter(Cta* ctas, uint32_t capacity, uint32_t slow_warps, uint32_t stall_us,
                      uint32_t timeout_ms, uint32_t drop_line, uint32_t reorder) {
  const uint32_t slot = take_slot(capacity);
  Cta& cta = ctas[slot];
  fill(cta.cell, sizeof(cta.cell), kPoison);
  fill(&cta.control, sizeof(Control), 0);
  fill(sm100_smem, smem_bytes(), kPoison);  // an earlier launch's data could hide a missing wait
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  if (threadIdx.x == 0) {
    cta.schedule = {slow_warps, stall_us, timeout_ms, drop_line, reorder};
    cta.slot = slot;
    cta.threads = blockDim.x - 32 * kEngineWarps;
    cta.control.deadline = now() + 1000000ull * timeout_ms;
  }
  __syncthreads();
  return &cta;
}

// The extra warps' whole life. They are also the watchdog for hangs at named barriers.
HOOK void sm100_engine(Cta& cta) {
  Control& c = cta.control;
  const uint32_t threads = cta.threads, quarter = warp() - threads / 32;
  uint32_t cluster_phases = 0;
  bool in_batch = false;
  for (;;) {
    watchdog(cta, "block timed out", 0, 0);
    // Cluster barriers count every thread, so follow the kernel's arrivals.
    if (__any_sync(kAll, acquire(c.cluster_arrivals) > cluster_phases * threads)) {
      if (cluster_phases++) asm volatile("barrier.cluster.wait;" ::: "memory");
      asm volatile("barrier.cluster.arrive;" ::: "memory");
    }
    const bool exited = __all_sync(kAll, acquire(c.exited) == threads);
    bool busy = false;
    for (Queue& queue : c.queues) {
      if (!__all_sync(kAll, acquire(queue.owner))) break;
      const uint32_t chosen = choose(queue, quarter, cta.schedule.reorder, exited);
      if (chosen == kNone) continue;
      in_batch = run(cta, queue, quarter, chosen, in_batch);
      busy = true;
    }
    if (busy) continue;
    if (exited) break;
    __nanosleep(200);
  }
  if (cluster_phases) asm volatile("barrier.cluster.wait;" ::: "memory");
  __syncwarp();
  if (lane() == 0 && Atomic(c.engines_done).fetch_add(1, kAcqRel) == kEngineWarps - 1) {
    if (const uint32_t leaked = acquire(c.allocated)) fail("tensor memory leaked", 0, leaked);
    const uint32_t slot = cta.slot;
    __threadfence();
    atomicExch(&taken[slot], 0);
  }
}

HOOK void sm100_exit(Cta& cta) { Atomic(cta.control.exited).fetch_add(1, kAcqRel); }
HOOK void sm100_cluster_arrive(Cta& cta) { atomicAdd(&cta.control.cluster_arrivals, 1); }
HOOK void sm100_stall(Cta& cta) { stall(cta, warp()); }

HOOK uint32_t sm100_try_wait(Cta& cta, uint32_t barrier, uint32_t parity, uint32_t line) {
  if (line == cta.schedule.drop_line) return 1;
  uint32_t done;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  if (!done) watchdog(cta, "mbarrier wait timed out", line, barrier);
  return done;
}

// Hands out the highest free columns, so that a kernel which assumes base 0 is caught.
HOOK void sm100_alloc(Cta& cta, uint32_t destination, uint32_t count, uint32_t line) {
  if (lane() == 0) {
    Atomic allocated(cta.control.allocated);
    if (count < 32 || count > kColumns || count & (count - 1) || cta.control.relinquished) {
      fail("bad allocation", line, count);
    }
    int column = kColumns - count;
    while (column >= 0 && allocated.load() & units(column, count)) column -= count;
    if (column < 0) fail("out of tensor memory", line, count);
    allocated.fetch_or(units(column, count));
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(destination), "r"(column) : "memory");
  }
  __syncwarp();
}

HOOK void sm100_dealloc(Cta& cta, uint32_t taddr, uint32_t count, uint32_t line) {
  __syncwarp();
  if (lane() == 0) {
    check_allocated(cta, taddr, count, line);
    Atomic(cta.control.freed).fetch_or(units(taddr & 0xffff, count));
    Atomic(cta.control.allocated).fetch_and(~units(taddr & 0xffff, count));
  }
  __syncwarp();
}

HOOK void sm100_relinquish(Cta& cta) { cta.control.relinquished = 1; }

// These two return the region's first cell; the per-thread accesses are emitted inline. A load's
// come at tcgen05.wait::ld, and its registers hold NaN until then.
HOOK uint32_t* sm100_ld(Cta& cta, uint32_t taddr, uint32_t lanes, uint32_t columns, uint32_t line) {
  check_access(cta, {taddr, lanes, columns}, line);
  return &cta.cell[taddr & 0xffff][taddr >> 16];
}

// A store leaves NaN in its cells until tcgen05.wait::st.
HOOK uint32_t* sm100_st(Cta& cta, uint32_t taddr, uint32_t lanes, uint32_t columns, uint32_t line) {
  stall(cta, warp());
  check_access(cta, {taddr, lanes, columns}, line);
  Control& c = cta.control;
  const uint32_t row = taddr >> 16, first = taddr & 0xffff;
  if (c.pending_count[warp()] == kPendingStores) land_stores(cta);
  if (lane() < lanes) {
    for (uint32_t j = first; j < first + columns; ++j) cta.cell[j][row + lane()] = kPoison;
  }
  __syncwarp();
  if (lane() == 0) c.pending[warp()][c.pending_count[warp()]++] = {taddr, lanes, columns};
  __syncwarp();
  return &cta.deferred[first][row];
}

HOOK void sm100_wait_st(Cta& cta, uint32_t line) {
  if (line != cta.schedule.drop_line) land_stores(cta);
}

HOOK void sm100_mma(Cta& cta, uint32_t op, uint32_t d, uint64_t a, uint64_t b, uint32_t idesc,
                    uint32_t accumulate, uint32_t disabled_lanes, uint32_t a_scales,
                    uint32_t b_scales, uint32_t line) {
  if (disabled_lanes) fail("disabled output lanes are not modelled", line, disabled_lanes);
  enqueue(cta, Op(op), line, d, idesc, accumulate, a, b, a_scales, b_scales);
}

HOOK void sm100_commit(Cta& cta, uint32_t barrier, uint32_t cta_mask, uint32_t line) {
  enqueue(cta, kCommit, line, barrier, cta_mask, 0, 0, 0);
}
