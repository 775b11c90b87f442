shoal_add_test(fsdp_test shoal::fsdp shoal_test_support)
shoal_use_precompiled(fsdp_test tests)
