# The simulated device becomes the accelerator of the process that links it, so these tests have their own program.
shoal_add_test(streams_tests shoal::survive shoal_test_support GTest::gmock)
shoal_use_precompiled(streams_tests tests)
