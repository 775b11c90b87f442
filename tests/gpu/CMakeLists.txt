# Not a CTest test: run.sh runs it where there is a GPU.
if(NOT SHOAL_WITH_NCCL)
  return()
endif()

add_executable(gpu_tests gpu_test.cpp ../streams/training.cpp ../streams/trainings.cpp)
target_link_libraries(gpu_tests PRIVATE shoal::nccl shoal::fsdp shoal_test_support GTest::gtest_main)
shoal_use_precompiled(gpu_tests tests)
