# `cmake --install` and CPack. The component `program` is small, and finds its libraries where the build did.
# `libraries` adds copies of LibTorch, CUDA's libraries and Arrow in the wheels' layout, which the program prefers.
# `notices` has their licences.

set(private lib/finetune)
set(bundled_paths "")

function(finetune_bundle folder destination)
  install(DIRECTORY ${folder}/ DESTINATION ${private}/${destination} COMPONENT libraries FILES_MATCHING
          REGEX "/lib[^/]*\\.so[.0-9]*$" REGEX "/(include|tests|lib[^/]*(python|flight|acero|dataset|substrait)[^/]*)$" EXCLUDE)
  set(bundled_paths ${bundled_paths} "$ORIGIN/../${private}/${destination}" PARENT_SCOPE)
endfunction()

# The licences and notices of the wheels that match, each in a folder of its wheel's name.
function(finetune_bundle_notices pattern)
  file(GLOB wheels ${pattern}.dist-info)
  foreach(wheel IN LISTS wheels)
    file(GLOB_RECURSE notices ${wheel}/*)
    list(FILTER notices INCLUDE REGEX "/([Ll][Ii][Cc][Ee][Nn][CcSs][Ee]|NOTICE|COPYING|EULA)[^/]*$")
    cmake_path(GET wheel STEM LAST_ONLY name)
    foreach(notice IN LISTS notices ITEMS ${wheel}/METADATA)  # names the licence if the wheel lacks its text
      file(RELATIVE_PATH path ${wheel} ${notice})
      cmake_path(GET path PARENT_PATH folder)
      install(FILES ${notice} DESTINATION share/doc/finetune/notices/${name}/${folder} COMPONENT notices)
    endforeach()
  endforeach()
endfunction()

# A LibTorch in a shared prefix, as from a package manager, stays where it is.
if(TORCH_LIBRARY_DIR MATCHES "torch/lib$")
  finetune_bundle(${TORCH_LIBRARY_DIR} torch/lib)
  finetune_bundle_notices(${TORCH_LIBRARY_DIR}/../../torch-*)
  finetune_bundle_notices(${TORCH_LIBRARY_DIR}/../../nvidia_*)
  foreach(folder IN LISTS TORCH_WHEEL_LIBRARY_DIRS)
    string(REGEX MATCH "nvidia/[^/]+/lib$" destination ${folder})
    finetune_bundle(${folder} ${destination})
  endforeach()
endif()
if(TARGET arrow AND ARROW_LIBRARY MATCHES "^(.*/pyarrow)/[^/]+$")
  set(arrow_folder ${CMAKE_MATCH_1})
  finetune_bundle(${arrow_folder} pyarrow)
  finetune_bundle_notices(${arrow_folder}-*)
endif()

# These are headers, and so are compiled into the program.
foreach(package IN ITEMS libcli11-dev nlohmann-json3-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION share/doc/finetune/notices/${package} COMPONENT program OPTIONAL)
endforeach()

foreach(notice IN ITEMS LICENSE NOTICE 3rdparty/dlpack/LICENSE 3rdparty/picojson/picojson.h)  # the header has its licence
  cmake_path(GET notice PARENT_PATH folder)
  install(FILES ${XGRAMMAR_SOURCE_DIR}/${notice} DESTINATION share/doc/finetune/notices/xgrammar/${folder} COMPONENT program)
endforeach()

# The build uses the same search path. CMake would otherwise pad it with empty entries, meaning the working directory.
# Its first entry is where scripts/pack-gpu puts Arrow, and scripts/test-gpu links LibTorch.
set(PACKED_LIBRARIES $ORIGIN/../${private})
set(search_path ${PACKED_LIBRARIES} ${bundled_paths} ${TORCH_WHEEL_LIBRARY_DIRS} ${TORCH_LIBRARY_DIR} ${arrow_folder})
set_target_properties(finetune PROPERTIES INSTALL_RPATH "${search_path}" INSTALL_RPATH_USE_LINK_PATH ON
                                          BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS finetune DESTINATION bin COMPONENT program)
install(DIRECTORY configs DESTINATION share/finetune COMPONENT program PATTERN shapes EXCLUDE)  # generated pictures
# `--config quickstart` looks in the same place from the build.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/finetune)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${PROJECT_BINARY_DIR}/share/finetune/configs SYMBOLIC)
install(DIRECTORY docs DESTINATION share/doc/finetune COMPONENT program)
install(FILES README.md DESTINATION share/doc/finetune COMPONENT program)
install(FILES scripts/completions/finetune DESTINATION share/bash-completion/completions COMPONENT program)
install(FILES scripts/completions/_finetune DESTINATION share/zsh/vendor-completions COMPONENT program)

set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Fine-tunes Llama-family models with LoRA and QLoRA")
set(CPACK_PACKAGE_CONTACT "the finetune project")
set(CPACK_PACKAGE_VENDOR finetune)
set(CPACK_THREADS 0)
set(CPACK_GENERATOR TZST)

# A Debian package depends on the packages that hold the system's libraries that the program links.
find_program(DPKG dpkg)
if(DPKG)
  set(CPACK_GENERATOR DEB)
  set(CPACK_DEBIAN_COMPRESSION_TYPE zstd)
  set(depends ca-certificates libstdc++6)
  get_target_property(fmt_library fmt::fmt LOCATION)
  foreach(library IN LISTS yaml_LINK_LIBRARIES onig_LINK_LIBRARIES utf8proc_LINK_LIBRARIES sentencepiece_LINK_LIBRARIES
                           microhttpd_LINK_LIBRARIES png_LINK_LIBRARIES jpeg_LINK_LIBRARIES webp_LINK_LIBRARIES
                           exif_LINK_LIBRARIES CURL_LIBRARIES OPENSSL_CRYPTO_LIBRARY ZLIB_LIBRARIES fmt_library)
    file(REAL_PATH ${library} file)
    cmake_path(GET file FILENAME name)
    execute_process(COMMAND ${DPKG} --search "*/${name}" OUTPUT_VARIABLE owner ERROR_QUIET)
    if(owner MATCHES "^([^:]+):")
      list(APPEND depends ${CMAKE_MATCH_1})
    endif()
  endforeach()
  list(FILTER depends EXCLUDE REGEX "-dev$")
  list(REMOVE_DUPLICATES depends)
  list(JOIN depends ", " CPACK_DEBIAN_PACKAGE_DEPENDS)
endif()
include(CPack)
