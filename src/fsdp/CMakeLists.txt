shoal_add_layer(fsdp)
target_link_libraries(shoal_fsdp PUBLIC shoal::backend)
shoal_use_precompiled(shoal_fsdp library)

# Many small files over the same heavy headers compile several times faster in batches. The files that need torch::nn
# make one of their own.
set_target_properties(shoal_fsdp PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB schedule CONFIGURE_DEPENDS schedule*.cpp *_watch.cpp root.cpp timeline.cpp unit.cpp)
file(GLOB transfer CONFIGURE_DEPENDS *_weights.cpp reducer.cpp gradient*.cpp usage_exchange.cpp)
file(GLOB front CONFIGURE_DEPENDS module_*.cpp sharded_model.cpp adamw.cpp grad_scaler.cpp)
foreach(batch sources schedule transfer front)
  set_source_files_properties(${${batch}} PROPERTIES UNITY_GROUP ${batch})
endforeach()
