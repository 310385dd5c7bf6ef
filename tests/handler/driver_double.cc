// Stands in for libcuda.so.1 in tests: it prints what it is asked, and fails as the environment says.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

static int Setting(const char* name, int otherwise = 0) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

extern "C" {

CUresult cuGetErrorName(CUresult, const char** name) {
  *name = "CUDA_ERROR_OF_THE_DOUBLE";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = Setting("DRIVER_VERSION", 13000);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = Setting("DEVICE");
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  puts("load");
  *library = (CUlibrary)code;
  return CUresult(Setting("LOAD_RESULT"));
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char*) {
  *kernel = (CUkernel)library;
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel) {
  *function = (CUfunction)(size_t(100) + Setting("DEVICE"));
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute, int bytes, CUkernel, CUdevice device) {
  printf("allow %d bytes on device %d\n", bytes, device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* sms, CUdevice_attribute, CUdevice device) {
  *sms = 10 + device;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = 1;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  memset(map, 1, sizeof *map);
  return CUDA_SUCCESS;
}

// Really writes, so that AddressSanitizer sees a fill that leaves its buffer.
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t size, CUstream) {
  memset((void*)address, byte, size);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream, void** parameters, void**) {
  printf("launch %zu with %u blocks and %d\n", (size_t)function, blocks, *(int*)parameters[1]);
  return CUDA_SUCCESS;
}
}
