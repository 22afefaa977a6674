find_package(Catch2 REQUIRED)

add_library(test_support STATIC support/main.cpp support/scratch.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
if(Catch2_VERSION VERSION_GREATER_EQUAL 3)
  target_include_directories(test_support SYSTEM PUBLIC support/catch3)
else()
  target_compile_definitions(test_support PUBLIC CATCH_CONFIG_FAST_COMPILE)
endif()
# Only this source names the checkout, so ccache serves all the others to any checkout.
set_property(SOURCE support/scratch.cpp PROPERTY COMPILE_DEFINITIONS FINETUNE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Tests spend their time in the libraries, so their own code is compiled quickly rather than well.
target_compile_options(test_support PUBLIC -O0)
target_link_libraries(test_support PUBLIC Catch2::Catch2 finetune_base finetune_warnings)

# finetune_test(NAME target...): the program test_NAME, from this folder's test_*.cpp as one unit.
function(finetune_test name)
  add_executable(test_${name})
  finetune_folder_unit(test_${name} all_tests test_*.cpp)
  target_link_libraries(test_${name} PRIVATE test_support ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
list(TRANSFORM folders REPLACE "/CMakeLists.txt$" "")
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
