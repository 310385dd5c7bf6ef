#include "kernels.h"

#include <algorithm>
#include <climits>
#include <map>
#include <mutex>

#include "driver.h"

namespace jax_sparse_attn {
namespace {

struct Entry {
  const Kernel kernel;
  CUkernel handle = nullptr;  // independent of any device
  std::map<CUdevice, LoadedKernel> loaded{};
};

// Never held across a call to the driver. Loading can wait for a device, which can be waiting in a
// collective for another device, whose thread must be able to load and launch meanwhile. Threads
// that race both load, which costs a little memory once.
std::mutex mutex;
std::map<std::string, Entry, std::less<>> entries;

std::string CudaVersion(int version) {
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

CUkernel LoadCubin(const Kernel& kernel) {
  int version;
  CU(cuDriverGetVersion, &version);
  if (version < kernel.driver.cuda) {
    throw std::runtime_error("the NVIDIA driver supports " + CudaVersion(version) +
                             ", but the kernels for this GPU need " +
                             CudaVersion(kernel.driver.cuda) + "; install driver " +
                             std::to_string(kernel.driver.release) + " or later");
  }
  CUlibrary library;
  CUkernel handle;
  CU(cuLibraryLoadData, &library, kernel.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  CU(cuLibraryGetKernel, &handle, library, kernel.symbol.c_str());
  return handle;
}

LoadedKernel LoadOn(CUdevice device, const Kernel& kernel, CUkernel handle) {
  CUfunction function;
  int sms, major, resident, version;
  CU(cuDriverGetVersion, &version);
  CU(cuKernelGetFunction, &function, handle);
  CU(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes,
     handle, device);
  CU(cuDeviceGetAttribute, &sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident, function, kernel.threads,
     kernel.shared_bytes);
  const unsigned per_sm = std::min<unsigned>(std::max(resident, 1), kernel.ctas_per_sm);
  return {&kernel, function, per_sm ? per_sm * sms : INT_MAX, major >= 10,
          kernel.starts_early && version >= 12030};
}

}  // namespace

void RegisterKernel(std::string name, Kernel kernel) {
  std::lock_guard lock(mutex);
  entries.try_emplace(std::move(name), Entry{std::move(kernel)});
}

LoadedKernel LoadKernel(std::string_view name) try {
  CUdevice device;
  CU(cuCtxGetDevice, &device);
  std::unique_lock lock(mutex);
  const auto found = entries.find(name);
  if (found == entries.end()) {
    throw std::runtime_error(
        "not in the installed package; the program was lowered by another build of "
        "jax_sparse_attn, so lower or export it again");
  }
  Entry& entry = found->second;
  if (entry.loaded.contains(device)) return entry.loaded.at(device);
  CUkernel handle = entry.handle;
  lock.unlock();
  if (!handle) handle = LoadCubin(entry.kernel);
  const LoadedKernel loaded = LoadOn(device, entry.kernel, handle);
  lock.lock();
  entry.handle = handle;
  return entry.loaded.try_emplace(device, loaded).first->second;
} catch (const std::exception& error) {
  throw std::runtime_error("kernel " + std::string(name) + ": " + error.what());
}

}  // namespace jax_sparse_attn
