# A project of its own, because libFuzzer needs clang. docs/troubleshooting.md has the commands.
cmake_minimum_required(VERSION 3.25)
project(shoal_wire_fuzzer LANGUAGES CXX)

set(root "${PROJECT_SOURCE_DIR}/../../..")
set(sources types.cpp kernels/baseline.cpp kernels/kernels.cpp kernels/scalar.cpp kernels/extents.cpp
            net/messaging/frame_reader.cpp net/hello.cpp net/messaging/matcher.cpp net/messages.cpp
            os/library.cpp os/process.cpp os/procfs.cpp os/sleep.cpp os/socket.cpp
            transport/libfabric/buffers.cpp transport/libfabric/multiplexer.cpp
            transport/tls/encryption.cpp transport/tls/identity.cpp transport/tls/openssl.cpp
            transport/tls/session.cpp)
list(TRANSFORM sources PREPEND "${root}/src/comm/")
set(survival keeper/keeper.cpp keeper/protocol.cpp keeper/held_files.cpp keeper/ownership.cpp store/table.cpp)
list(TRANSFORM survival PREPEND "${root}/src/survive/")
set_source_files_properties(${survival} PROPERTIES UNITY_GROUP survival)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP comm)
add_executable(fuzz_wire wire_fuzzer.cpp ${sources} ${survival})
set_target_properties(fuzz_wire PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_features(fuzz_wire PRIVATE cxx_std_20)
target_include_directories(fuzz_wire PRIVATE "${root}/include" "${root}/src")
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzz_wire PRIVATE -O1 -gline-tables-only ${sanitizers})
target_link_options(fuzz_wire PRIVATE ${sanitizers} -Wl,--wrap=kill)
