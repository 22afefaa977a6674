// Runs a model's vision tower for the Python tests.
//   tower_probe REQUEST
// The request is JSON: `model`, `dtype`, `device`, `plain`, and `largest` as [width, height, tokens]. With `views`, a
// safetensors file of [height, width, 3] bytes, their features go to `output`, under `scale` and `shift`.
// Prints the plan's bytes, and after a run the peak memory, the seconds and the fingerprint.
#include <iostream>

#include "base/stopwatch.h"
#include "ops/matmul.h"
#include "vision/tower.h"

namespace finetune {
namespace {

Json probe_tower(const Json& request) {
  ops::count_cpu_tensors();
  const fs::path folder = request.at("model").get<std::string>();
  const Architecture model = read_architecture(folder, {});
  const at::Device device(request.value("device", "cpu"));
  const std::map<std::string, at::ScalarType> types = {
      {"float32", at::kFloat}, {"float16", at::kHalf}, {"bfloat16", at::kBFloat16}};
  const at::ScalarType dtype = types.at(request.value("dtype", "float32"));
  const TowerKernels kernels{.plain = request.value("plain", false)};
  const std::array<int64_t, 3> largest = request.at("largest");
  const TowerBytes bytes = tower_bytes(model, {{largest[0], largest[1]}, 1, largest[2]}, device.type(), dtype, kernels);
  Json report = {{"weights", bytes.weights}, {"work", bytes.work}};
  if (!request.contains("views")) return report;

  ops::use_references(kernels.plain);
  if (device.is_cuda()) {
    ops::activate_gpu(device);
    ops::reserve_matmul_workspace(device);
  }
  const int64_t before = ops::peak_memory(device);
  const WeightFiles files(folder);
  const std::unique_ptr<Tower> tower = load_tower(model, files, device, dtype, kernels);
  const SafetensorsFile views(request.at("views").get<std::string>());
  const auto features_of = [&](const at::Tensor& pixels) {
    const std::string_view rgb = bytes_of(pixels);
    return tower->features({{pixels.size(1), pixels.size(0)}, {rgb.begin(), rgb.end()}},
                           {request.at("scale"), request.at("shift")});
  };
  const Stopwatch clock;
  for (const auto& [name, pixels] : views.tensors()) features_of(pixels);
  report["seconds"] = clock.seconds();
  report["peak"] = ops::peak_memory(device) - before;
  report["fingerprint"] = tower_fingerprint(model, files);

  NamedTensors results;
  for (const auto& [name, pixels] : views.tensors()) results[name] = features_of(pixels).cpu();
  write_safetensors(request.at("output").get<std::string>(), results, {});
  return report;
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  std::cout << finetune::probe_tower(finetune::Json::parse(argv[1])) << '\n';
} catch (...) {
  const finetune::Failure failure = finetune::current_failure();
  std::cerr << failure.message << '\n';
  return failure.exit_code;
}
