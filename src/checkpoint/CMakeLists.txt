shoal_require(nlohmann_json)
shoal_require(xxHash)

shoal_add_layer(checkpoint)
target_link_libraries(shoal_checkpoint
  PUBLIC shoal::backend $<TARGET_NAME_IF_EXISTS:shoal::fsdp>
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> $<BUILD_INTERFACE:xxHash::headers>)
shoal_use_precompiled(shoal_checkpoint library)

file(GLOB without_torch CONFIGURE_DEPENDS format/*.cpp)
set_source_files_properties(${without_torch} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
# Only these touch every byte or every row. The rest waits for the disk, and optimising it would double its compile time.
file(GLOB_RECURSE bookkeeping CONFIGURE_DEPENDS *.cpp)
list(FILTER bookkeeping EXCLUDE REGEX "/(checksum|recipe|selection)\\.cpp$")
set_source_files_properties(${bookkeeping} PROPERTIES COMPILE_OPTIONS -Og)
