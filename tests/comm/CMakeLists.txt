shoal_add_test(comm_tests shoal::comm)
target_compile_options(comm_tests PRIVATE -O1 -ffp-contract=off)
set_target_properties(comm_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)
