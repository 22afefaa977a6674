file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(finetune ${sources})
set_source_files_properties(options.cpp PROPERTIES COMPILE_DEFINITIONS FINETUNE_VERSION="${PROJECT_VERSION}")
target_link_libraries(finetune PRIVATE finetune_infer finetune_sweep CLI11::CLI11 finetune_warnings)
