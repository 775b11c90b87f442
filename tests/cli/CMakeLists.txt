shoal_add_test(cli_test)
target_sources(cli_test PRIVATE "${PROJECT_SOURCE_DIR}/src/cli/quota.cpp")
