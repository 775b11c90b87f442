# Defines shoal::torch: LibTorch's headers, c10 and torch_cpu. find_package(Torch) is avoided because on a CUDA
# wheel it demands a CUDA toolkit, which device-generic code does not need.
#
# Sets SHOAL_TORCH_DIR (unless it is given), SHOAL_TORCH_INCLUDE_DIR, SHOAL_TORCH_LIBRARY_DIR and SHOAL_TORCH_VERSION.

if(NOT SHOAL_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  # The second attempt sees past pip's build isolation, to the torch that the package will run with.
  foreach(environment "" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
    execute_process(
      COMMAND "${CMAKE_COMMAND}" -E env ${environment} "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
      OUTPUT_VARIABLE shoal_found_torch ERROR_QUIET)
    if(shoal_found_torch)
      break()
    endif()
  endforeach()
  if(NOT shoal_found_torch)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it, or set SHOAL_TORCH_DIR to a LibTorch folder.")
  endif()
  set(SHOAL_TORCH_DIR "${shoal_found_torch}")
endif()
file(REAL_PATH "${SHOAL_TORCH_DIR}" SHOAL_TORCH_DIR)

# conda keeps the headers in its environment's include folder, four levels above the Python package.
unset(SHOAL_TORCH_INCLUDE_DIR)
find_path(SHOAL_TORCH_INCLUDE_DIR torch/headeronly/version.h NO_CACHE NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
          PATHS "${SHOAL_TORCH_DIR}/include" "${SHOAL_TORCH_DIR}/../../../../include")
if(NOT SHOAL_TORCH_INCLUDE_DIR)
  message(FATAL_ERROR "${SHOAL_TORCH_DIR} does not hold the headers of torch 2.11 or later.")
endif()
file(STRINGS "${SHOAL_TORCH_INCLUDE_DIR}/torch/headeronly/version.h" SHOAL_TORCH_VERSION
     REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM SHOAL_TORCH_VERSION REPLACE "^.* " "")
list(JOIN SHOAL_TORCH_VERSION "." SHOAL_TORCH_VERSION)
if(SHOAL_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Shoal needs torch 2.11 or later, but ${SHOAL_TORCH_DIR} holds ${SHOAL_TORCH_VERSION}.")
endif()

# Under conda the libraries are links into the environment's lib folder, which also holds the C++ library that torch needs.
file(REAL_PATH "${SHOAL_TORCH_DIR}/lib/libc10.so" SHOAL_TORCH_LIBRARY_DIR)
cmake_path(GET SHOAL_TORCH_LIBRARY_DIR PARENT_PATH SHOAL_TORCH_LIBRARY_DIR)

if(TARGET shoal::torch)
  return()
endif()
add_library(shoal::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(shoal::torch INTERFACE
  "${SHOAL_TORCH_INCLUDE_DIR}" "${SHOAL_TORCH_INCLUDE_DIR}/torch/csrc/api/include")
# The layout of some LibTorch classes depends on NDEBUG, and its binaries are built with it.
target_compile_definitions(shoal::torch INTERFACE NDEBUG)
target_compile_features(shoal::torch INTERFACE cxx_std_20)
target_link_directories(shoal::torch INTERFACE "${SHOAL_TORCH_LIBRARY_DIR}")
target_link_libraries(shoal::torch INTERFACE
  "${SHOAL_TORCH_LIBRARY_DIR}/libtorch_cpu.so" "${SHOAL_TORCH_LIBRARY_DIR}/libc10.so")
