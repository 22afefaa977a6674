// LibTorch keeps memory until exit, and the CUDA driver maps where the shadow gap would be. The simulated GPU
// may be preloaded.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __asan_default_options() {
  return "detect_leaks=0:protect_shadow_gap=0:malloc_context_size=0:verify_asan_link_order=0";
}
