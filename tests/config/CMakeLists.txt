finetune_test(config finetune_report)
target_sources(test_config PRIVATE ${PROJECT_SOURCE_DIR}/apps/finetune/flag_values.cpp ${PROJECT_SOURCE_DIR}/apps/finetune/flags.cpp)
target_include_directories(test_config PRIVATE ${PROJECT_SOURCE_DIR}/apps)
