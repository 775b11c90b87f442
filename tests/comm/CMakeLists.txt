shoal_add_test(comm_tests shoal::comm)
target_compile_options(comm_tests PRIVATE -O1 -ffp-contract=off)
