shoal_add_test(comm_tests shoal::comm)
target_compile_options(comm_tests PRIVATE -O1 -ffp-contract=off)
if(SHOAL_SANITIZE STREQUAL thread)
  # These take a third of the time, so they have a target of their own: `make test-tsan-large`.
  set(large "*.ManyWindowsAtEveryHostCount:*.SixtyFourRanks:*.SeveralWideLevels")
  set_tests_properties(comm_tests PROPERTIES ENVIRONMENT "GTEST_FILTER=-${large}")
  add_test(NAME comm_large COMMAND comm_tests --gtest_filter=${large} CONFIGURATIONS whole)
  set_tests_properties(comm_large PROPERTIES TIMEOUT 900)
endif()

# The same tests run on every transport, which the environment chooses: in short form by default, and whole with
# `ctest -C whole`, less those that are `unfit` for it.
string(JOIN : brief TransportChoice.* *Conformance.*/aabb *DefaultChunk* *Faults.AMismatch*/aabc *Faults.Abort*/aabc
       *ADeathIsNamedEverywhere*/aaabccdd *Messages.OneGivenUp*/ab *Messages.SmallSends*/ab *Messages.ArriveWhole*/ab)
function(shoal_test_transport name unfit)
  add_test(NAME comm_${name} COMMAND comm_tests --gtest_filter=${brief})
  add_test(NAME comm_${name}_whole COMMAND comm_tests --gtest_filter=-${unfit} CONFIGURATIONS whole)
  set_tests_properties(comm_${name} comm_${name}_whole PROPERTIES TIMEOUT 900 ENVIRONMENT "${ARGN}")
endfunction()

set(key "${CMAKE_CURRENT_BINARY_DIR}/test.key")
file(GENERATE OUTPUT "${key}" CONTENT "This key is public, and only for tests.\n" FILE_PERMISSIONS OWNER_READ OWNER_WRITE)
shoal_test_transport(key "" "SHOAL_KEY_FILE=${key}")
shoal_test_transport(clear "" SHOAL_ENCRYPT=0)
shoal_test_transport(flows "*OverIpv6:Scale.*" SHOAL_SOCKET_IFNAME=lo,lo,lo SHOAL_SOCKET_STREAMS=2)
shoal_test_transport(helpers "Scale.*" PRETENDED_CORES=24 SHOAL_SOCKET_STREAMS=3)

find_library(SHOAL_LIBFABRIC fabric PATHS /opt/amazon/efa/lib /opt/amazon/efa/lib64)
if(SHOAL_LIBFABRIC AND SHOAL_LIBFABRIC_INCLUDE_DIR)
  # Its tcp provider fills about 100 MB for each rank, which takes a sanitizer seconds.
  set(unfit "*SeveralWideLevels:*SixtyFourRanks:Scale.*:Strangers.*")
  if(NOT SHOAL_SANITIZE)
    shoal_test_transport(libfabric "${unfit}" SHOAL_TRANSPORT=libfabric FI_PROVIDER=tcp)
  endif()

  # With this library the machine seems to have RDMA hardware. Only in the clear is memory sent in place.
  set(strict "${PROJECT_BINARY_DIR}/strict")
  add_library(strict_libfabric MODULE strict/strict_libfabric.cpp)
  target_include_directories(strict_libfabric SYSTEM PRIVATE "${SHOAL_LIBFABRIC_INCLUDE_DIR}")
  target_compile_definitions(strict_libfabric PRIVATE REAL_LIBFABRIC="${SHOAL_LIBFABRIC}")
  target_compile_options(strict_libfabric PRIVATE -O0)
  set_target_properties(strict_libfabric PROPERTIES OUTPUT_NAME fabric SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY "${strict}")
  add_dependencies(comm_tests strict_libfabric)
  shoal_test_transport(strict "${unfit}" "LD_LIBRARY_PATH=${strict}" STRICT_LIBFABRIC=1 SHOAL_TRANSPORT=libfabric
                       SHOAL_ENCRYPT=0 FI_PROVIDER=tcp FI_OFI_RXM_BUFFER_SIZE=1024 FI_OFI_RXM_MSG_RX_SIZE=32)
endif()
