shoal_add_layer(comm)
find_package(Threads REQUIRED)
target_link_libraries(shoal_comm PRIVATE Threads::Threads)
# Contraction into fused multiply-adds would let hosts with different processors disagree in the last bit.
target_compile_options(shoal_comm PRIVATE -ffp-contract=off)
