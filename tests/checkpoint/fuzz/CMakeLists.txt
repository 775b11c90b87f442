# A project of its own, because libFuzzer needs clang and the readers need no LibTorch. docs/checkpoint-format.md has
# the commands.
cmake_minimum_required(VERSION 3.25)
project(shoal_checkpoint_fuzzer LANGUAGES CXX)

set(root "${PROJECT_SOURCE_DIR}/../../..")
list(APPEND CMAKE_MODULE_PATH "${root}/cmake")
include(ShoalDependencies)
shoal_require(nlohmann_json)
shoal_require(xxHash)

set(sources checksum.cpp file.cpp json.cpp local_files.cpp manifest.cpp recipe.cpp recipe_json.cpp safetensors.cpp
            selection.cpp tensor.cpp)
list(TRANSFORM sources PREPEND "${root}/src/checkpoint/format/")
add_executable(fuzz_readers readers.cpp ${sources} "${root}/src/comm/os/process.cpp")
set_target_properties(fuzz_readers PROPERTIES UNITY_BUILD ON)
target_compile_features(fuzz_readers PRIVATE cxx_std_20)
target_include_directories(fuzz_readers PRIVATE "${root}/include" "${root}/src")
target_link_libraries(fuzz_readers PRIVATE nlohmann_json::nlohmann_json xxHash::headers)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzz_readers PRIVATE -O1 -gline-tables-only ${sanitizers})
target_link_options(fuzz_readers PRIVATE ${sanitizers})
