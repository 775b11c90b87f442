# Every ```cpp block in the docs is a whole program, built here and run on two ranks in an empty folder.

function(shoal_add_sample name code)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "@code@\n" @ONLY)
  add_executable(${name} "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
  target_link_libraries(${name} PRIVATE shoal::shoal)
  shoal_use_precompiled(${name} tests)
  add_test(NAME ${name}
           COMMAND sh -c "rm -rf $0.run && mkdir $0.run && cd $0.run && exec \"$1\" run -n 2 \"$2\""
                   ${name} $<TARGET_FILE:shoal_cli> $<TARGET_FILE:${name}>)
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endfunction()

file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page IN LISTS pages)
  cmake_path(GET page STEM stem)
  file(READ "${page}" rest)
  set(number 0)
  while(rest MATCHES "\n```cpp\n(.*)")
    set(rest "${CMAKE_MATCH_1}")
    string(FIND "${rest}" "\n```" length)
    string(SUBSTRING "${rest}" 0 ${length} code)
    math(EXPR number "${number} + 1")
    shoal_add_sample(sample_${stem}_${number} "${code}")
  endwhile()
endforeach()
