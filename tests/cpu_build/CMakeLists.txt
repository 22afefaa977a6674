# The program as a build for the CPU has it, without a second build: these objects take the place of those in cuda/.
file(GLOB stand_ins CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/lib/*/cpu/*.cpp)
add_executable(finetune_for_cpu ${stand_ins})
set_target_properties(finetune_for_cpu PROPERTIES WITHOUT_TORCH_CUDA ON)
target_link_libraries(finetune_for_cpu PRIVATE finetune_commands finetune_ops finetune_warnings)
