shoal_add_layer(fsdp)
target_link_libraries(shoal_fsdp PUBLIC shoal::backend)
shoal_use_precompiled(shoal_fsdp library)

# Many small files over the same heavy headers compile several times faster in batches: one for each folder.
set_target_properties(shoal_fsdp PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources shoal_fsdp SOURCES)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
