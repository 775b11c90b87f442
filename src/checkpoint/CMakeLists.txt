shoal_require(nlohmann_json)
shoal_require(xxHash)

shoal_add_layer(checkpoint)
target_link_libraries(shoal_checkpoint
  PUBLIC shoal::backend $<TARGET_NAME_IF_EXISTS:shoal::fsdp>
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> $<BUILD_INTERFACE:xxHash::headers>)
shoal_use_precompiled(shoal_checkpoint library)

set_target_properties(shoal_checkpoint PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)

# The format's code must compile without torch's headers.
file(GLOB without_torch CONFIGURE_DEPENDS format/*.cpp)
set_source_files_properties(${without_torch} PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
# Only these files touch every byte, row or tensor. Optimising the rest would double its compile time.
target_compile_options(shoal_checkpoint PRIVATE -Og)
set_source_files_properties(format/checksum.cpp format/json.cpp format/manifest.cpp format/plan.cpp
                            format/recipe.cpp format/safetensors.cpp format/selection.cpp format/tensor.cpp
                            PROPERTIES COMPILE_OPTIONS -O2)
