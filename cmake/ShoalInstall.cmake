# What `cmake --install` and the wheel hold. In a wheel the prefix is the Python package's folder.
include(CMakePackageConfigHelpers)

get_property(layers GLOBAL PROPERTY SHOAL_LAYERS)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/shoal")

set(torch_paths "")
if(SHOAL_WITH_TORCH)
  if(SKBUILD)
    file(RELATIVE_PATH inside_torch "${SHOAL_TORCH_DIR}" "${SHOAL_TORCH_LIBRARY_DIR}")
    list(APPEND torch_paths "$ORIGIN/../../torch/${inside_torch}")
  endif()
  # A torch that was installed only for the build is soon gone, and anyone could then put libraries in its place.
  if(NOT SHOAL_TORCH_LIBRARY_DIR MATCHES "^(/var)?/tmp/")
    list(APPEND torch_paths "${SHOAL_TORCH_LIBRARY_DIR}")
  endif()

  list(TRANSFORM layers PREPEND shoal:: OUTPUT_VARIABLE layer_targets)
  add_library(shoal_all INTERFACE)
  add_library(shoal::shoal ALIAS shoal_all)
  target_link_libraries(shoal_all INTERFACE ${layer_targets})
  set_target_properties(shoal_all PROPERTIES EXPORT_NAME shoal)
  set_target_properties(shoal_cli PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};${torch_paths}")
  install(TARGETS shoal_all EXPORT shoal-torch)
  install(TARGETS shoal_cli)
  install(TARGETS shoal_keeper DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  install(DIRECTORY include/shoal TYPE INCLUDE)
  install(FILES cmake/ShoalTorch.cmake DESTINATION "${package_dir}")
endif()

install(TARGETS shoal_comm EXPORT shoal-comm)
install(EXPORT shoal-comm NAMESPACE shoal:: DESTINATION "${package_dir}")
install(DIRECTORY include/shoal/comm DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/shoal")
list(REMOVE_ITEM layers comm)
foreach(layer IN LISTS layers)
  set_target_properties(shoal_${layer} PROPERTIES INSTALL_RPATH "$ORIGIN;${torch_paths}")
  install(TARGETS shoal_${layer} EXPORT shoal-torch)
endforeach()
if(layers)
  install(EXPORT shoal-torch NAMESPACE shoal:: DESTINATION "${package_dir}")
endif()

if(SKBUILD)
  # The package imports torch first, so the extension needs no path to it.
  set_target_properties(shoal_python PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS shoal_python DESTINATION .)
  install(FILES "${PROJECT_BINARY_DIR}/python/shoal/_build.py" DESTINATION .)
  install(FILES python/_shoal_command.py python/_shoal_store.py python/_shoal_switch.py DESTINATION "${SKBUILD_PLATLIB_DIR}")
endif()

configure_package_config_file(cmake/shoalConfig.cmake.in shoalConfig.cmake INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(shoalConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/shoalConfig.cmake" "${PROJECT_BINARY_DIR}/shoalConfigVersion.cmake"
        DESTINATION "${package_dir}")
