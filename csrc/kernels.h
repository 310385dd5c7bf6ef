// The cubins that Python has registered, and their functions on each device.
#pragma once

#include <cuda.h>

#include <string>
#include <string_view>
#include <vector>

namespace jax_sparse_attn {

// The oldest that can load a cubin.
struct Driver {
  int cuda;  // as cuDriverGetVersion gives it
  int release;
};

struct Kernel {
  std::string cubin, symbol;
  unsigned threads, shared_bytes;
  unsigned ctas_per_sm;  // not 0 for a persistent kernel, whose grid is cut to fit the device
  std::vector<size_t> parameter_bytes;
  Driver driver;
  bool starts_early = false;  // it waits by itself for the launch before it, so the two can overlap
};

struct LoadedKernel {
  const Kernel* kernel;
  CUfunction function;
  unsigned max_ctas;
  bool on_blackwell;  // or later
  bool starts_early;  // if the driver can also record that in a graph
};

// A name holds its cubin's hash, so registering it again changes nothing.
void RegisterKernel(std::string name, Kernel kernel);

// Loads the kernel on the current device, unless it is there already. Safe from any thread, and
// never waits for another thread's load.
LoadedKernel LoadKernel(std::string_view name);

}  // namespace jax_sparse_attn
