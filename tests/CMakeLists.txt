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
# CMake's UNITY_BUILD would include them by absolute path, which ccache cannot share between checkouts.
function(finetune_test name)
  file(GLOB sources RELATIVE ${PROJECT_SOURCE_DIR}/tests CONFIGURE_DEPENDS test_*.cpp)
  list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n")
  list(JOIN sources "" includes)
  file(CONFIGURE OUTPUT all_tests.cpp CONTENT "${includes}")
  add_executable(test_${name} ${CMAKE_CURRENT_BINARY_DIR}/all_tests.cpp)
  target_link_libraries(test_${name} PRIVATE test_support ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
list(TRANSFORM folders REPLACE "/CMakeLists.txt$" "")
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
