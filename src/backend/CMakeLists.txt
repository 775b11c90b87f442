shoal_add_layer(backend)
target_link_libraries(shoal_backend PUBLIC shoal::comm shoal::torch)
shoal_use_precompiled(shoal_backend library)
# Loading LibTorch's headers, even precompiled, takes longer than compiling most of these files.
set_target_properties(shoal_backend PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 11)
