add_library(finetune_commands OBJECT)
finetune_folder_unit(finetune_commands commands *.cpp)
target_compile_definitions(finetune_commands PRIVATE FINETUNE_VERSION="${PROJECT_VERSION}")
target_compile_options(finetune_commands PRIVATE -O1)  # flags and printing: quicker to compile, and never hot
target_link_libraries(finetune_commands PRIVATE finetune_train finetune_evaluate finetune_export finetune_serve finetune_sweep finetune_starter finetune_track CLI11::CLI11 finetune_warnings)

add_executable(finetune)
target_link_libraries(finetune PRIVATE finetune_commands)
