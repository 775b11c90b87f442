shoal_require(CLI11)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(shoal_cli ${sources})
set_target_properties(shoal_cli PROPERTIES OUTPUT_NAME shoal)
target_include_directories(shoal_cli PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_definitions(shoal_cli PRIVATE "SHOAL_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(shoal_cli PRIVATE CLI11::CLI11 shoal::survive)
# These files only parse arguments, and optimising CLI11 takes longer than compiling all the rest.
file(GLOB parsers CONFIGURE_DEPENDS main.cpp *_command.cpp)
set_source_files_properties(${parsers} PROPERTIES COMPILE_OPTIONS -O0)

# Ranks start it from beside the libraries. It does without LibTorch, so that it is small and starts at once.
add_executable(shoal_keeper keeper/main.cpp $<TARGET_OBJECTS:shoal_keeping>)
set_target_properties(shoal_keeper PROPERTIES
  OUTPUT_NAME shoal-keeper RUNTIME_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}" INSTALL_RPATH "$ORIGIN")
target_include_directories(shoal_keeper PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(shoal_keeper PRIVATE shoal::comm)
add_dependencies(shoal_survive shoal_keeper)
