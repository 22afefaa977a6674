# The small libraries, all from the system's packages.

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(sentencepiece REQUIRED IMPORTED_TARGET sentencepiece)

# Debian builds cpp-httplib as a library. Others ship it as the header alone.
pkg_check_modules(httplib QUIET IMPORTED_TARGET GLOBAL cpp-httplib)
if(httplib_FOUND)
  add_library(httplib ALIAS PkgConfig::httplib)
else()
  find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
  add_library(httplib INTERFACE IMPORTED)
  target_include_directories(httplib INTERFACE ${HTTPLIB_INCLUDE_DIR})
endif()
