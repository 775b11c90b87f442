if(NOT SHOAL_WITH_TORCH)
  return()
endif()

add_library(shoal_test_support STATIC ranks.cpp)
target_include_directories(shoal_test_support PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(shoal_test_support PUBLIC shoal::backend GTest::gtest)
shoal_use_precompiled(shoal_test_support tests)
