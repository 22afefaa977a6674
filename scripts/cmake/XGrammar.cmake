# XGrammar's C++ library as the target `xgrammar`, built from its source package. pip fetches the package, and so obeys
# the user's index and proxy. XGrammar's own CMake file would add Python bindings, link-time optimisation and -Werror.

set(version 0.2.9)
set(hash 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
set(XGRAMMAR_ARCHIVE "" CACHE FILEPATH "xgrammar-${version}.tar.gz, for a machine with no network")
set(folder ${PROJECT_BINARY_DIR}/xgrammar)
set(XGRAMMAR_SOURCE_DIR ${folder}/xgrammar-${version})

file(SHA256 ${CMAKE_CURRENT_LIST_FILE} stamp)

function(xgrammar_replace file old new)
  set(path ${XGRAMMAR_SOURCE_DIR}/cpp/${file})
  file(READ ${path} before)
  string(REPLACE "${old}" "${new}" after "${before}")
  if(after STREQUAL before)
    message(FATAL_ERROR "XGrammar no longer has `${old}`. Check whether the repair is still needed.")
  endif()
  file(WRITE ${path} "${after}")
endfunction()

if(NOT EXISTS ${XGRAMMAR_SOURCE_DIR}/${stamp})
  set(archive ${XGRAMMAR_ARCHIVE})
  if(NOT archive)
    set(archive ${XGRAMMAR_SOURCE_DIR}.tar.gz)
  endif()
  if(NOT XGRAMMAR_ARCHIVE AND NOT EXISTS ${archive})
    # The Python whose environment holds LibTorch is sure to have pip.
    find_program(FINETUNE_PYTHON python3 HINTS ${TORCH_LIBRARY_DIR}/../../../../../bin)
    file(WRITE ${folder}/requirement.txt "xgrammar==${version} --hash=sha256:${hash}\n")
    execute_process(COMMAND ${FINETUNE_PYTHON} -m pip download --quiet --disable-pip-version-check --no-input --no-deps
                            --no-binary xgrammar --requirement requirement.txt WORKING_DIRECTORY ${folder})
  endif()
  if(EXISTS ${archive})
    file(SHA256 ${archive} found_hash)
  endif()
  if(NOT found_hash STREQUAL hash)
    message(FATAL_ERROR "${archive} is missing, or is not XGrammar ${version}'s source package. Check the network and "
                        "that python3 has pip, or fetch the package from PyPI and name it with -DXGRAMMAR_ARCHIVE.")
  endif()
  file(REMOVE_RECURSE ${XGRAMMAR_SOURCE_DIR})
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder})

  # Each repair closes a way to an answer that is not valid. A string with a length may hold no control character.
  xgrammar_replace(json_schema_converter.cc [[{'\r', '\r'}, {'\n', '\n'}}, true)]] "{0, 31}}, true)")
  # An exponent of three digits may overflow, which many parsers refuse.
  xgrammar_replace(json_schema_converter.cc "            one_or_more_digits}"
                   [[Repeat(rule_name + "_exponent", builder_.AddCharacterClass({{'0', '9'}}), 1, 2)}]])
  # The second regex engine, which takes the patterns that the first refuses, would let a quote into the string.
  xgrammar_replace(json_schema_converter.cc "// Keep regex conversion independent."
                   [[if (json_string) XGRAMMAR_LOG(WARNING) << "pattern " << regex; //]])
  # Surrogates and overlong forms are not UTF-8. Each would decode to several U+FFFD, and break a length or a pattern.
  xgrammar_replace(fsm_builder.cc "// Step2. Divide the range into several ranges," [[
    const uint32_t valid[][2] = {{0, 0x7F}, {0xC280, 0xDFBF}, {0xE0A080, 0xED9FBF}, {0xEE8080, 0xEFBFBF}, {0xF0908080, 0xF48FBFBF}};
    for (const auto& [low, high] : valid)
      if (min <= high && low <= max) AddSameLengthCharacterRange(fsm, from, to, std::max(min, low), std::min(max, high));
    return; //]])
  file(TOUCH ${XGRAMMAR_SOURCE_DIR}/${stamp})
endif()

file(GLOB_RECURSE sources ${XGRAMMAR_SOURCE_DIR}/cpp/*.cc)
list(FILTER sources EXCLUDE REGEX "/cpp/tvm_ffi/")
add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w)
target_include_directories(xgrammar SYSTEM PUBLIC ${XGRAMMAR_SOURCE_DIR}/include ${XGRAMMAR_SOURCE_DIR}/3rdparty/dlpack/include
                                           PRIVATE ${XGRAMMAR_SOURCE_DIR}/3rdparty/picojson)
target_link_libraries(xgrammar PRIVATE Threads::Threads)
