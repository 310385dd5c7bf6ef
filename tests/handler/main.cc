// Runs the handler without XLA. Each line of input is a device, a kernel's name and a program.
#include <iostream>
#include <iterator>
#include <sstream>

#include "kernels.h"
#include "program.h"

int main() {
  using namespace jax_sparse_attn;
  RegisterKernel("known", {"cubin", "symbol", 128, 99000, 1, {8, 4, 128}});
  std::vector<char> memory(256);
  const Buffer buffers[] = {memory};
  for (std::string line, device, name; std::getline(std::cin, line);) {
    std::istringstream words(line);
    words >> device >> name;
    setenv("DEVICE", device.c_str(), 1);
    const std::vector<int64_t> program{std::istream_iterator<int64_t>(words), {}};
    try {
      const LoadedKernel kernels[] = {LoadKernel(name)};
      RunProgram(program, kernels, buffers, nullptr);
      std::cout << "done" << std::endl;
    } catch (const std::exception& error) {
      std::cout << "refused: " << error.what() << std::endl;
    }
  }
}
