// Runs the handler without XLA. Each line of input is a device, a kernel's name, the bytes of the
// call's one buffer and a program. With an argument, it runs `LoadSideBySide` instead.
#include <future>
#include <iostream>
#include <iterator>
#include <sstream>

#include "driver.h"
#include "kernels.h"
#include "program.h"

using namespace jax_sparse_attn;

extern "C" void DoubleSetDevice(CUdevice);
extern "C" void DoubleHoldNextLoad(std::promise<void>*, std::future<void>*);

LoadedKernel LoadOn(CUdevice device, const std::string& name) {
  DRIVER(DoubleSetDevice)(device);
  return LoadKernel(name);
}

// While one thread's load does not end, others must fetch and load what they need.
void LoadSideBySide() {
  LoadOn(0, "known");
  std::promise<void> started, release;
  std::future<void> may_end = release.get_future();
  DRIVER(DoubleHoldNextLoad)(&started, &may_end);
  auto held = std::async(std::launch::async, LoadOn, 1, "second");
  started.get_future().wait();
  for (const char* name : {"known", "second"}) {
    for (CUdevice device : {0, 1}) LoadOn(device, name);
  }
  std::cout << "others went on" << std::endl;
  release.set_value();
  const LoadedKernel loaded = held.get();  // that thread prints too
  std::cout << "held load gave " << (size_t)loaded.function << std::endl;
}

int main(int argc, char**) {
  RegisterKernel("known", {"cubin", "symbol", 128, 99000, 1, {8, 4, 128}, {12000, 525}});
  RegisterKernel("second", {"cubin", "symbol", 128, 0, 1, {8, 4, 128}, {12090, 575}});
  RegisterKernel("early", {"cubin", "symbol", 128, 0, 1, {8, 4, 128}, {12000, 525}, true});
  if (argc > 1) return LoadSideBySide(), 0;
  for (std::string line, name; std::getline(std::cin, line);) {
    std::istringstream words(line);
    size_t device, bytes;
    words >> device >> name >> bytes;
    const std::vector<int64_t> program{std::istream_iterator<int64_t>(words), {}};
    std::vector<char> memory(std::min<size_t>(bytes, 256));  // larger buffers are only for maps
    const Buffer buffers[] = {{memory.data(), bytes}};
    try {
      const LoadedKernel kernels[] = {LoadOn(device, name)};
      RunProgram(program, kernels, buffers, nullptr);
      std::cout << "done" << std::endl;
    } catch (const std::exception& error) {
      std::cout << "refused: " << error.what() << std::endl;
    }
  }
}
