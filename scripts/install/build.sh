# shellcheck shell=bash disable=SC2154  # common.sh and toolchain.sh set the variables
# Configures and builds.

cached_option_is_on() { grep -qx "$1:BOOL=ON" "$build/CMakeCache.txt"; }

run_cmake() {
  cmake -S "$root" -B "$build" "$@" || fail "CMake failed, for the reason above. docs/install.md lists what it needs."
}

# CMake caches the compilers and libraries that it finds, so a change of toolchain needs a new CMake cache.
configure() {
  local site stamp=$build/setup-options
  site=$(site_packages)
  local options=(-G Ninja "-DCMAKE_PREFIX_PATH=$libtorch;$site/pyarrow" -DFINETUNE_CUDA=OFF)
  if [[ -n $nvcc ]]; then
    options[-1]=-DCMAKE_CUDA_COMPILER=$nvcc
    local architectures
    architectures=$(cuda_architectures "$stamp")
    if [[ -n $architectures ]]; then options+=("-DCMAKE_CUDA_ARCHITECTURES=$architectures"); fi
  fi
  if [[ ! -f $build/CMakeCache.txt || ! -f $stamp || $(<"$stamp") != "$root ${options[*]}" ]]; then
    say "configuring $build"
    rm -rf "$stamp" "$build/CMakeCache.txt" "$build/CMakeFiles"
    run_cmake "${options[@]}" -DFINETUNE_WERROR=ON "-DFINETUNE_TESTS=$($with_tests && echo ON || echo OFF)"
    echo "$root ${options[*]}" >"$stamp"
  elif $with_tests && ! { cached_option_is_on FINETUNE_TESTS && cached_option_is_on FINETUNE_WERROR; }; then
    run_cmake -DFINETUNE_TESTS=ON -DFINETUNE_WERROR=ON
  fi
}

# Silent when nothing is stale.
run_ninja() {
  (cd "$build" && ninja -j "$(job_count)" "$@") 2>&1 | tee "$build/build.log" |
    sed -u '/Re-checking globbed directories/d; /^ninja: no work to do/d'
}

# Running and testing compile with the same flags, -Werror among them, so that neither rebuilds the other's work.
# A plain run drops -Werror only if the compiler gives warnings.
build_project() {
  configure
  if run_ninja "$($with_tests && echo all || echo finetune)"; then return; fi
  if ! $with_tests && grep -q '\[-Werror' "$build/build.log"; then
    say "this compiler has warnings; building again without treating them as errors"
    run_cmake -DFINETUNE_WERROR=OFF
    if run_ninja finetune; then return; fi
  fi
  fail "the build failed; see above, or $build/build.log. If memory ran out, set CMAKE_BUILD_PARALLEL_LEVEL=1."
}
