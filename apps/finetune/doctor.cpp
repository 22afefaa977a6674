#include <ATen/Version.h>
#include <torch/version.h>

#include <algorithm>

#include "base/json.h"
#include "base/resources.h"
#include "base/strings.h"
#include "commands.h"
#include "dist/checks.h"
#include "dist/group.h"
#include "dist/launcher.h"
#include "dist/rank.h"
#include "ops/self_check.h"
#include "train/machine.h"

namespace finetune {
namespace {

constexpr int64_t kLinkTestBytes = 64 << 20;

void print(const Options& options, const std::string& check, bool ok, const std::string& detail) {
  const OrderedJson line = {{"check", check}, {"ok", ok}, {"detail", detail}};
  fmt::print("{}\n", options.json ? dump_json(line) : fmt::format("{:6} {}: {}", ok ? "ok" : "FAILED", check, detail));
  std::fflush(stdout);
}

// On this rank's GPU, and then between the ranks.
int check_rank(const Options& options, const Machine& machine, const World& world) {
  const at::Device device = machine.device(world);
  bool all_passed = true;
  if (device.is_cuda()) {
    const ops::Gpu& gpu = machine.gpu(world);
    ops::activate_gpu(device);
    std::vector<ops::CheckResult> results = ops::check_kernels(device, gpu.capability);
    std::ranges::move(ops::check_attention(device, gpu.capability), std::back_inserter(results));
    const auto passed = std::ranges::count_if(results, &ops::CheckResult::passed);
    all_passed = passed == std::ssize(results);
    for (const ops::CheckResult& result : results) {
      if (result.passed()) continue;
      print(options, result.name, false,
            fmt::format("on GPU {} it is off by {:.3g}, and {:.3g} is allowed", gpu.index, result.error,
                        result.tolerance));
    }
    print(options, fmt::format("GPU {}", gpu.index), all_passed,
          fmt::format("{}, sm_{}, {}; {} of {} kernel checks agree with their twins", gpu.name, gpu.capability,
                      format_bytes(gpu.memory), passed, results.size()));
  }
  const std::unique_ptr<Group> group = join_group(world, device);
  const double seconds = time_all_reduce(*group, device, kLinkTestBytes);
  if (world.size > 1 && world.rank == 0) {
    print(options, device.is_cuda() ? "NCCL" : "ranks", true,
          fmt::format("{} ranks summed {} in {:.1f} ms", world.size, format_bytes(kLinkTestBytes), 1000 * seconds));
  }
  if (std::ranges::count(group->exchange(all_passed ? "" : "failed"), "failed") == 0) return 0;
  throw MachineError(
      "some kernels disagree with their twins. Do not train on this GPU; try another, or another driver.");
}

}  // namespace

int run_doctor(const Options& options) {
  const Machine machine = Machine::survey(options.device, options.gpus);
  const auto body = [&](const World& world) {
    return with_device_errors([&] { return check_rank(options, machine, world); });
  };
  if (const auto world = given_world(options.launch)) return run_rank(*world, body);

  print(options, "build", true, fmt::format("LibTorch {}, {}", TORCH_VERSION, ops::describe_build()));
  print(options, "host", true,
        fmt::format("{} cores ({}), {} of free memory", usable_cores(), at::get_cpu_capability(),
                    format_bytes(available_memory())));
  if (machine.gpus.empty()) {
    const std::string why = options.device == DeviceChoice::Cpu ? "of --device cpu" : ops::survey_gpus().problem;
    print(options, "GPUs", machine.why_cpu.empty(),
          fmt::format("none is used, because {}. Training runs on the CPU; kernels and NCCL were not checked", why));
    if (!machine.why_cpu.empty()) return static_cast<int>(ExitCode::MachineFailed);
  }
  // A lone GPU gets two ranks, so that NCCL is checked there too.
  const auto gpus = static_cast<int>(machine.gpus.size());
  const Layout layout = plan_layout(options.launch, gpus == 0 ? 1 : std::max(gpus, 2));
  return layout.needs_launcher() ? launch(layout, options.arguments, {}) : run_rank(World{}, body);
}

}  // namespace finetune
