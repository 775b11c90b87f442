find_library(SHOAL_TORCH_CUDA torch_cuda PATHS "${SHOAL_TORCH_DIR}/lib" NO_DEFAULT_PATH)
find_library(SHOAL_C10_CUDA c10_cuda PATHS "${SHOAL_TORCH_DIR}/lib" NO_DEFAULT_PATH)
if(NOT SHOAL_TORCH_CUDA OR NOT SHOAL_C10_CUDA)
  message(FATAL_ERROR "SHOAL_WITH_NCCL needs a CUDA build of torch, and ${SHOAL_TORCH_DIR} is not one.")
endif()
find_package(CUDAToolkit REQUIRED)
# The layout of torch's NCCL classes depends on NCCL's version, so the header that its wheel came with goes first.
find_path(SHOAL_NCCL_INCLUDE_DIR nccl.h REQUIRED
          HINTS "${SHOAL_TORCH_DIR}/../nvidia/nccl/include" "${SHOAL_TORCH_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})

shoal_add_layer(nccl)
target_compile_definitions(shoal_nccl PRIVATE USE_C10D_NCCL)
target_include_directories(shoal_nccl SYSTEM PRIVATE "${SHOAL_NCCL_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(shoal_nccl PUBLIC shoal::backend PRIVATE "${SHOAL_TORCH_CUDA}" "${SHOAL_C10_CUDA}")
