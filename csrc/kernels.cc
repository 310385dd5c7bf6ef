#include "kernels.h"

#include <algorithm>
#include <climits>
#include <map>
#include <mutex>

#include "driver.h"

namespace jax_sparse_attn {
namespace {

struct Entry {
  Kernel kernel;
  CUkernel handle = nullptr;  // independent of any device
  std::map<CUdevice, LoadedKernel> loaded{};
};

std::mutex mutex;
std::map<std::string, Entry, std::less<>> entries;

LoadedKernel LoadOn(CUdevice device, Entry& entry) {
  const Kernel& kernel = entry.kernel;
  if (!entry.handle) {
    int version;
    CU(cuDriverGetVersion, &version);
    if (version < 12000) {
      throw std::runtime_error("the NVIDIA driver supports CUDA " + std::to_string(version / 1000) +
                               "." + std::to_string(version % 1000 / 10) +
                               "; install one that supports CUDA 12 or later");
    }
    CUlibrary library;
    CU(cuLibraryLoadData, &library, kernel.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    CU(cuLibraryGetKernel, &entry.handle, library, kernel.symbol.c_str());
  }
  CUfunction function;
  int sms, resident;
  CU(cuKernelGetFunction, &function, entry.handle);
  CU(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes,
     entry.handle, device);
  CU(cuDeviceGetAttribute, &sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident, function, kernel.threads,
     kernel.shared_bytes);
  const unsigned per_sm = std::min<unsigned>(std::max(resident, 1), kernel.blocks_per_sm);
  return {&kernel, function, per_sm ? per_sm * sms : INT_MAX};
}

}  // namespace

void RegisterKernel(std::string name, Kernel kernel) {
  std::lock_guard lock(mutex);
  entries.try_emplace(std::move(name), Entry{std::move(kernel)});
}

LoadedKernel LoadKernel(std::string_view name) try {
  std::lock_guard lock(mutex);
  const auto found = entries.find(name);
  if (found == entries.end()) {
    throw std::runtime_error(
        "not in the installed package; the program was lowered by another build of "
        "jax_sparse_attn, so lower or export it again");
  }
  Entry& entry = found->second;
  CUdevice device;
  CU(cuCtxGetDevice, &device);
  if (!entry.loaded.contains(device)) entry.loaded.emplace(device, LoadOn(device, entry));
  return entry.loaded.at(device);
} catch (const std::exception& error) {
  throw std::runtime_error("kernel " + std::string(name) + ": " + error.what());
}

}  // namespace jax_sparse_attn
