shoal_add_layer(backend)
target_link_libraries(shoal_backend PUBLIC shoal::comm shoal::torch)
shoal_use_precompiled(shoal_backend library)
