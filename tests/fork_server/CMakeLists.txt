add_library(fork_server MODULE fork_server.cpp)
target_link_libraries(fork_server PRIVATE ${CMAKE_DL_LIBS} finetune_warnings)
