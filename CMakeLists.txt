cmake_minimum_required(VERSION 3.26)
project(jax_sparse_attn LANGUAGES CXX)

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI csrc/kernels.cc csrc/module.cc csrc/program.cc)
target_compile_features(_native PRIVATE cxx_std_20)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native DESTINATION jax_sparse_attn)

# The XLA FFI headers and cuda.h come from build requirements: no CUDA toolkit is needed.
foreach(package jaxlib nvidia.cuda_runtime)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${package} as p; print(p.__path__[0], end='')"
    OUTPUT_VARIABLE root COMMAND_ERROR_IS_FATAL ANY)
  target_include_directories(_native SYSTEM PRIVATE "${root}/include")
endforeach()

# The catalog says what to build and the build's own cache what is stale, so this always runs.
set(cubins "${CMAKE_CURRENT_BINARY_DIR}/_cubins")
add_custom_target(cubins ALL
  COMMAND "${Python_EXECUTABLE}" -B -m _kernels.build "${cubins}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/jax_sparse_attn"
  USES_TERMINAL VERBATIM)
install(DIRECTORY "${cubins}" DESTINATION jax_sparse_attn)
