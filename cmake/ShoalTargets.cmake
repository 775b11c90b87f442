# Settings and helpers that all of Shoal's own targets share.
include(GNUInstallDirs)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

find_program(SHOAL_CCACHE ccache)
if(SHOAL_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # The sloppiness lets ccache work with precompiled headers; the base directory lets clones share a cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
      "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${SHOAL_CCACHE}")
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
if(SHOAL_WARNINGS_AS_ERRORS)
  add_compile_options(-Werror)
endif()
if(SHOAL_SANITIZE)
  # Instrumented code is slow to optimise.
  string(REPLACE -O2 -O1 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
  add_compile_options(-fsanitize=${SHOAL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${SHOAL_SANITIZE})
endif()

add_library(shoal_relative_paths INTERFACE)
target_compile_options(shoal_relative_paths INTERFACE "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")

# Makes the shared library shoal::<layer> from every source under the calling directory.
function(shoal_add_layer layer)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(shoal_${layer} SHARED ${sources})
  add_library(shoal::${layer} ALIAS shoal_${layer})
  set_target_properties(shoal_${layer} PROPERTIES EXPORT_NAME ${layer} DEFINE_SYMBOL "")
  target_compile_features(shoal_${layer} PUBLIC cxx_std_20)
  target_include_directories(shoal_${layer}
    PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
    PRIVATE "${PROJECT_SOURCE_DIR}/src")
  set_property(GLOBAL APPEND PROPERTY SHOAL_LAYERS ${layer})
  # Unity files include by absolute path, which would reach __FILE__ and keep clones from sharing ccache's results.
  target_link_libraries(shoal_${layer} PRIVATE
    "$<BUILD_INTERFACE:$<$<BOOL:$<TARGET_PROPERTY:shoal_${layer},UNITY_BUILD>>:shoal_relative_paths>>")
endfunction()

# Makes a GoogleTest program from every source in the calling directory, and one CTest test that runs it.
function(shoal_add_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name} ${sources})
  # A file's compile time goes mostly to the templates in its headers, which a batch instantiates once.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/tests")
  target_link_libraries(${name} PRIVATE GTest::gtest_main ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()
