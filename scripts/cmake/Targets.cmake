# How the project's own targets are built, and the tools that speed up the build.

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

add_library(finetune_warnings INTERFACE)
target_compile_options(finetune_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${FINETUNE_WERROR}>>:-Werror>")

# finetune_unit(TARGET NAME source...): compiles the sources, given relative to this folder, as one translation unit.
# Most of a small source's time goes to LibTorch's and nlohmann's headers, which a unit parses once. So names in
# anonymous namespaces must differ within a folder. CMake's UNITY_BUILD would include the sources by absolute path, which
# ccache cannot share between checkouts.
function(finetune_unit target name)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  list(TRANSFORM ARGN REPLACE ".+" "#include \"${folder}/\\0\"\n" OUTPUT_VARIABLE includes)
  list(JOIN includes "" includes)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "${includes}")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
endfunction()

# finetune_folder_unit(TARGET NAME PATTERN): as finetune_unit, for the sources that match the pattern.
function(finetune_folder_unit target name pattern)
  file(GLOB sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS ${pattern})
  finetune_unit(${target} ${name} ${sources})
endfunction()

# finetune_library(NAME [PUBLIC target...] [PRIVATE target...]): finetune_NAME, one unit of this folder's sources.
function(finetune_library name)
  cmake_parse_arguments(PARSE_ARGV 1 link "" "" "PUBLIC;PRIVATE")
  file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cpp)
  list(FILTER sources EXCLUDE REGEX "(^|/)(cpu|cuda|arrow|isa)/")  # each library chooses among these itself
  add_library(finetune_${name} STATIC)
  finetune_unit(finetune_${name} ${name} ${sources})
  target_include_directories(finetune_${name} PUBLIC ${PROJECT_SOURCE_DIR}/lib)
  target_link_libraries(finetune_${name} PUBLIC ${link_PUBLIC} PRIVATE ${link_PRIVATE} finetune_warnings)
endfunction()
