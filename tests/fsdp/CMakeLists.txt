shoal_add_test(fsdp_test shoal::fsdp shoal_test_support)
shoal_use_precompiled(fsdp_test tests)

add_executable(fsdp_step_time EXCLUDE_FROM_ALL bench/step_time.cpp)
target_link_libraries(fsdp_step_time PRIVATE shoal::fsdp)
shoal_use_precompiled(fsdp_step_time tests)
