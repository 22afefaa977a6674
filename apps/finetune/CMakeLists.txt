file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(finetune_commands OBJECT ${sources})
set_source_files_properties(options.cpp PROPERTIES COMPILE_DEFINITIONS FINETUNE_VERSION="${PROJECT_VERSION}")
target_link_libraries(finetune_commands PRIVATE finetune_train finetune_evaluate finetune_export finetune_sweep CLI11::CLI11 finetune_warnings)

add_executable(finetune)
target_link_libraries(finetune PRIVATE finetune_commands)
