shoal_add_test(survive_tests shoal::survive shoal_test_support)
shoal_use_precompiled(survive_tests tests)
