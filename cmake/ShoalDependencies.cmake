include(ShoalSources)

# Defines the target of a header-only package from its sources, unless find_path (given the remaining arguments)
# finds it.
function(shoal_import_headers package target)
  shoal_describe_package(${package})
  set(directory directory-NOTFOUND)
  find_path(directory ${header} NO_CACHE ${ARGN})
  if(NOT directory)
    shoal_obtain_sources(${package} sources)
    set(directory "${sources}/${subdirectory}")
  endif()
  add_library(${target} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${target} INTERFACE "${directory}")
endfunction()

# Makes a third-party package's target available everywhere: the installed package if there is one, or else the
# pinned sources.
#
#   GTest          GTest::gtest_main, GTest::gmock
#   nlohmann_json  nlohmann_json::nlohmann_json
#   CLI11          CLI11::CLI11
#   xxHash         xxHash::headers (define XXH_INLINE_ALL before including it)
#   pybind11       pybind11::headers
function(shoal_require package)
  if(package STREQUAL GTest)
    if(NOT TARGET GTest::gtest_main)
      find_package(GTest CONFIG QUIET GLOBAL)
    endif()
    if(NOT TARGET GTest::gtest_main)
      shoal_obtain_sources(GTest sources)
      set(INSTALL_GTEST OFF)
      set_property(DIRECTORY APPEND PROPERTY COMPILE_OPTIONS -w)
      add_subdirectory("${sources}" "${PROJECT_BINARY_DIR}/googletest" EXCLUDE_FROM_ALL SYSTEM)
      get_property(options DIRECTORY PROPERTY COMPILE_OPTIONS)
      list(POP_BACK options)
      set_property(DIRECTORY PROPERTY COMPILE_OPTIONS ${options})
    endif()
  elseif(package STREQUAL xxHash)
    if(NOT TARGET xxHash::headers)
      shoal_import_headers(xxHash xxHash::headers)
    endif()
  elseif(package STREQUAL pybind11)
    # Torch's Python types are visible only to a pybind11 with the same internals, so torch's own copy comes first,
    # and a system copy, which may be years older, never counts.
    if(NOT TARGET pybind11::headers)
      shoal_import_headers(pybind11 pybind11::headers PATHS "${SHOAL_TORCH_INCLUDE_DIR}" NO_DEFAULT_PATH)
    endif()
  else()
    if(NOT TARGET ${package}::${package})
      find_package(${package} CONFIG QUIET GLOBAL)
    endif()
    if(NOT TARGET ${package}::${package})
      shoal_import_headers(${package} ${package}::${package})
    endif()
  endif()
endfunction()
