# Defines shoal::torch: LibTorch's headers, c10 and torch_cpu. find_package(Torch) is avoided because on a CUDA
# wheel it demands a CUDA toolkit, which device-generic code does not need.
if(TARGET shoal::torch)
  return()
endif()

if(NOT SHOAL_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE torch_dir RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it, or set SHOAL_TORCH_DIR to a LibTorch folder.")
  endif()
  set(SHOAL_TORCH_DIR "${torch_dir}" CACHE PATH "The folder that holds LibTorch's include and lib")
endif()

add_library(shoal::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(shoal::torch INTERFACE
  "${SHOAL_TORCH_DIR}/include" "${SHOAL_TORCH_DIR}/include/torch/csrc/api/include")
# The layout of some LibTorch classes depends on NDEBUG, and its binaries are built with it.
target_compile_definitions(shoal::torch INTERFACE NDEBUG)
target_compile_features(shoal::torch INTERFACE cxx_std_20)
target_link_directories(shoal::torch INTERFACE "${SHOAL_TORCH_DIR}/lib")
target_link_libraries(shoal::torch INTERFACE
  "${SHOAL_TORCH_DIR}/lib/libtorch_cpu.so" "${SHOAL_TORCH_DIR}/lib/libc10.so")
