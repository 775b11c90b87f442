shoal_add_test(checkpoint_tests shoal::checkpoint shoal_test_support)
shoal_use_precompiled(checkpoint_tests tests)
target_compile_definitions(checkpoint_tests PRIVATE "FIXTURES=\"${CMAKE_CURRENT_SOURCE_DIR}/fixtures\"")
