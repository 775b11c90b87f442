shoal_add_layer(comm)
find_package(Threads REQUIRED)
target_link_libraries(shoal_comm PRIVATE Threads::Threads)
# Contraction into fused multiply-adds would let hosts with different processors disagree in the last bit.
target_compile_options(shoal_comm PRIVATE -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(shoal_comm PRIVATE SHOAL_X86_KERNELS)
  set_source_files_properties(kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(kernels/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw")
endif()
# Most of each file's compile time is the standard library's headers. Files with flags of their own stay apart.
set_target_properties(shoal_comm PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
