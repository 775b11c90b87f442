shoal_add_layer(survive)
target_link_libraries(shoal_survive PUBLIC shoal::checkpoint PRIVATE ${CMAKE_DL_LIBS}
                      $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
shoal_use_precompiled(shoal_survive library)
set_target_properties(shoal_survive PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
# These run over all state in every step. The estimates must have the same bits in vectors as one by one.
set_source_files_properties(memory/reversal.cpp memory/quick_digest.cpp PROPERTIES
                            SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON
                            COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math;-fopenmp-simd")

# The keeper's own program has these files too.
file(GLOB keeping CONFIGURE_DEPENDS keeper/*.cpp)
add_library(shoal_keeping OBJECT ${keeping})
target_include_directories(shoal_keeping PRIVATE "${PROJECT_SOURCE_DIR}/src")
get_target_property(sources shoal_survive SOURCES)
list(REMOVE_ITEM sources ${keeping})
set_target_properties(shoal_survive PROPERTIES SOURCES "${sources};$<TARGET_OBJECTS:shoal_keeping>")
