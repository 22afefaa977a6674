add_library(probe_main OBJECT probe.cpp)
target_compile_options(probe_main PRIVATE -O0)
target_link_libraries(probe_main PUBLIC finetune_train PRIVATE finetune_warnings)

add_executable(probe)
target_link_libraries(probe PRIVATE probe_main)
add_executable(probe_on_host)
target_link_libraries(probe_on_host PRIVATE probe_main host_kernels)
