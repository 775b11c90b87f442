# LibTorch's headers are most of the compile time, so they are parsed once per kind of target.

function(shoal_define_precompiled kind)
  cmake_parse_arguments(ARG "" "" "HEADERS;OPTIONS" ${ARGN})
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/precompiled.cpp" CONTENT "")
  add_library(precompiled_${kind} OBJECT EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/precompiled.cpp")
  target_link_libraries(precompiled_${kind} PRIVATE shoal::torch)
  target_precompile_headers(precompiled_${kind} PRIVATE ${ARG_HEADERS})
  # GCC accepts a precompiled header only under the code generation options that it was made with.
  target_compile_options(precompiled_${kind} PRIVATE -fPIC $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess> ${ARG_OPTIONS})
  set_target_properties(precompiled_${kind} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
endfunction()

# Compiles a target with the precompiled header, and the options, of a kind defined below.
function(shoal_use_precompiled target kind)
  get_target_property(options precompiled_${kind} COMPILE_OPTIONS)
  set_target_properties(${target} PROPERTIES COMPILE_OPTIONS "${options}" POSITION_INDEPENDENT_CODE OFF DEFINE_SYMBOL "")
  target_precompile_headers(${target} REUSE_FROM precompiled_${kind})
endfunction()

shoal_define_precompiled(library
  HEADERS <ATen/core/Tensor.h> <ATen/record_function.h> <torch/csrc/autograd/function.h>
          <torch/csrc/distributed/c10d/Backend.hpp> <torch/csrc/distributed/c10d/ProcessGroup.hpp>)

# Tests spend their time inside LibTorch, so optimising them would only slow the build.
shoal_define_precompiled(tests
  HEADERS <torch/torch.h> <torch/csrc/distributed/c10d/Backend.hpp>
  OPTIONS -O0)
