finetune_test(data finetune_data)

add_executable(data_driver driver.cpp)
target_link_libraries(data_driver PRIVATE finetune_data finetune_config finetune_warnings)
