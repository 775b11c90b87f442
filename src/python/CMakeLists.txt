# The extension shoal._C, and a copy of the package in <build>/python that works from PYTHONPATH.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# pybind11 comes from torch's own headers, because types are shared only between modules that agree on its version.
shoal_define_precompiled(bindings
  HEADERS <torch/csrc/utils/pybind.h> <pybind11/chrono.h> <pybind11/functional.h> <pybind11/stl.h>
          <torch/csrc/distributed/c10d/ProcessGroup.hpp>
  OPTIONS -Og -fvisibility=hidden)
target_link_libraries(precompiled_bindings PRIVATE Python::Module)

set(staged "${PROJECT_BINARY_DIR}/python")
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(shoal_python MODULE WITH_SOABI ${sources})
set_target_properties(shoal_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY "${staged}/shoal")
target_include_directories(shoal_python PRIVATE "${PROJECT_SOURCE_DIR}/src")
find_library(SHOAL_TORCH_PYTHON torch_python HINTS "${SHOAL_TORCH_LIBRARY_DIR}" NO_CACHE REQUIRED)
target_link_libraries(shoal_python PRIVATE shoal::backend $<TARGET_NAME_IF_EXISTS:shoal::fsdp>
                                           $<TARGET_NAME_IF_EXISTS:shoal::survive> "${SHOAL_TORCH_PYTHON}")
shoal_use_precompiled(shoal_python bindings)
set_target_properties(shoal_python PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)
target_link_libraries(shoal_python PRIVATE shoal_relative_paths)

# The package compares these with the torch that it finds, before it loads the extension.
file(STRINGS "${SHOAL_TORCH_DIR}/version.py" torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
file(CONFIGURE OUTPUT "${staged}/shoal/_build.py"
     CONTENT "VERSION = \"@PROJECT_VERSION@\"\nTORCH_VERSION = \"@torch_version@\"\n" @ONLY)

file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/python/shoal" "${PROJECT_SOURCE_DIR}/python/shoal/*")
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/python/shoal/${entry}" "${staged}/shoal/${entry}" SYMBOLIC)
endforeach()
configure_file("${PROJECT_SOURCE_DIR}/cmake/shoal-checkpoint.in" "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/shoal-checkpoint" @ONLY
               FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
foreach(entry _shoal_store.py _shoal_switch.py)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/python/${entry}" "${staged}/${entry}" SYMBOLIC)
endforeach()
set(metadata "${staged}/shoal-${PROJECT_VERSION}.dist-info")
file(CONFIGURE OUTPUT "${metadata}/METADATA" CONTENT "Metadata-Version: 2.1\nName: shoal\nVersion: ${PROJECT_VERSION}\n")
file(CONFIGURE OUTPUT "${metadata}/entry_points.txt"
     CONTENT "[torch.backends]\nshoal = _shoal_switch:on_import_of_torch\n
[torch.distributed.backends]\nshoal = shoal._backend:register\n")
