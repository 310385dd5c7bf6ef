// The Python module, and the one XLA FFI handler behind every operation. It holds no policy.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "kernels.h"
#include "program.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
namespace nb = nanobind;

namespace jax_sparse_attn {
namespace {

std::vector<LoadedKernel> LoadKernels(std::string_view names) {
  std::vector<LoadedKernel> kernels;
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    kernels.push_back(LoadKernel(name));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
  return kernels;
}

Buffer View(const ffi::AnyBuffer& buffer) {
  return {static_cast<char*>(buffer.untyped_data()), buffer.size_bytes()};
}

// `names` are separated by spaces. Buffers are numbered by operands, then results. Loading can wait
// for the device, so it happens in the initialize stage, before any collective has started.
template <ffi::ExecutionStage stage>
ffi::Error Run(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
               std::string_view names, ffi::Span<const int64_t> program) try {
  const std::vector<LoadedKernel> kernels = LoadKernels(names);
  if (stage == ffi::ExecutionStage::kInitialize) return ffi::Error::Success();
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    buffers.push_back(View(operands.get<ffi::AnyBuffer>(i).value()));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    buffers.push_back(View(*results.get<ffi::AnyBuffer>(i).value()));
  }
  RunProgram({program.begin(), program.size()}, kernels, buffers, stream);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_sparse_attn: ") + error.what());
}

template <ffi::ExecutionStage stage>
nb::capsule Handler() {
  XLA_FFI_DEFINE_HANDLER(kHandler, Run<stage>,
                         ffi::Ffi::Bind<stage>()
                             .template Ctx<ffi::PlatformStream<CUstream>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .template Attr<std::string_view>("kernels")
                             .template Attr<ffi::Span<const int64_t>>("program"),
                         {ffi::Traits::kCmdBufferCompatible});
  return nb::capsule(reinterpret_cast<void*>(kHandler));
}

void Register(std::string name, nb::bytes cubin, std::string symbol, unsigned threads,
              unsigned shared_bytes, unsigned ctas_per_sm, std::vector<size_t> parameter_bytes,
              int cuda, int release, bool starts_early) {
  RegisterKernel(std::move(name),
                 {std::string(cubin.c_str(), cubin.size()), std::move(symbol), threads,
                  shared_bytes, ctas_per_sm, std::move(parameter_bytes), {cuda, release},
                  starts_early});
}

}  // namespace
}  // namespace jax_sparse_attn

NB_MODULE(_native, m) {
  using namespace jax_sparse_attn;
  m.attr("initialize") = Handler<ffi::ExecutionStage::kInitialize>();
  m.attr("execute") = Handler<ffi::ExecutionStage::kExecute>();
  m.def("register_kernel", &Register);
}
