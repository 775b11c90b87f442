shoal_require(CLI11)

add_executable(gpt gpt.cpp)
target_link_libraries(gpt PRIVATE shoal::survive CLI11::CLI11)
cmake_path(SET default_text NORMALIZE "${SHOAL_TORCH_INCLUDE_DIR}/c10/core/TensorImpl.h")
target_compile_definitions(gpt PRIVATE "DEFAULT_TEXT=\"${default_text}\"")
# Its time is spent inside LibTorch, so optimising it would only slow the build.
if(SHOAL_BUILD_TESTS)
  shoal_use_precompiled(gpt tests)
else()
  target_compile_options(gpt PRIVATE -O0)
endif()
