shoal_add_layer(fsdp)
target_link_libraries(shoal_fsdp PUBLIC shoal::backend)
shoal_use_precompiled(shoal_fsdp library)
# Many small files over the same heavy headers compile several times faster in batches.
set_target_properties(shoal_fsdp PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
