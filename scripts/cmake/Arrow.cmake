# Apache Arrow and Parquet as the target `arrow`, from the pyarrow wheel beside torch or from CMAKE_PREFIX_PATH.
# The wheel has no CMake package and no unversioned library names, so its files are found by hand.

option(FINETUNE_ARROW "Read Parquet and Arrow files when Apache Arrow is found" ON)

set(wheel ${TORCH_LIBRARY_DIR}/../../pyarrow)
cmake_path(NORMAL_PATH wheel)
find_path(ARROW_INCLUDE_DIR parquet/arrow/reader.h HINTS ${wheel}/include)
find_library(ARROW_LIBRARY NAMES libarrow.so.2500 arrow HINTS ${ARROW_INCLUDE_DIR}/.. NAMES_PER_DIR)
find_library(PARQUET_LIBRARY NAMES libparquet.so.2500 parquet HINTS ${ARROW_INCLUDE_DIR}/.. NAMES_PER_DIR)

if(FINETUNE_ARROW AND ARROW_INCLUDE_DIR AND ARROW_LIBRARY AND PARQUET_LIBRARY)
  add_library(arrow INTERFACE IMPORTED GLOBAL)
  target_include_directories(arrow INTERFACE ${ARROW_INCLUDE_DIR})
  target_link_libraries(arrow INTERFACE ${PARQUET_LIBRARY} ${ARROW_LIBRARY})
else()
  message(STATUS "Building without Parquet and Arrow files: that was asked for, or pyarrow 25 is missing")
endif()
