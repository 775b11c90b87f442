shoal_add_test(checkpoint_tests shoal::checkpoint shoal_test_support)
shoal_use_precompiled(checkpoint_tests tests)
target_compile_definitions(checkpoint_tests PRIVATE "FIXTURES=\"${CMAKE_CURRENT_SOURCE_DIR}/fixtures\"")

add_executable(two_by_two programs/two_by_two.cpp)
target_link_libraries(two_by_two PRIVATE shoal::checkpoint)
shoal_use_precompiled(two_by_two tests)
