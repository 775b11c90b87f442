shoal_require(CLI11)
shoal_require(nlohmann_json)

add_executable(gpt gpt.cpp)
target_link_libraries(gpt PRIVATE shoal::survive CLI11::CLI11)
cmake_path(SET default_text NORMALIZE "${SHOAL_TORCH_INCLUDE_DIR}/c10/core/TensorImpl.h")
target_compile_definitions(gpt PRIVATE "DEFAULT_TEXT=\"${default_text}\"")

add_executable(llama llama.cpp)
target_link_libraries(llama PRIVATE shoal::checkpoint CLI11::CLI11 nlohmann_json::nlohmann_json)

# Their time is spent inside LibTorch, so optimising them would only slow the build.
foreach(example gpt llama)
  if(SHOAL_BUILD_TESTS)
    shoal_use_precompiled(${example} tests)
  else()
    target_compile_options(${example} PRIVATE -O0)
  endif()
endforeach()
