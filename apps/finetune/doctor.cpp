#include <ATen/Version.h>
#include <torch/version.h>

#include <algorithm>

#include "base/json.h"
#include "base/resources.h"
#include "base/strings.h"
#include "commands.h"
#include "dist/group.h"
#include "dist/launcher.h"
#include "dist/rank.h"
#include "engine/placement.h"
#include "ops/checks.h"
#include "telemetry/nvml.h"

namespace finetune {
namespace {

constexpr int64_t kLinkTestBytes = 64 << 20;

void print(const Options& options, const std::string& check, bool ok, const std::string& detail) {
  const OrderedJson line = {{"check", check}, {"ok", ok}, {"detail", detail}};
  fmt::print("{}\n", options.json ? dump_json(line) : fmt::format("{:6} {}: {}", ok ? "ok" : "FAILED", check, detail));
  std::fflush(stdout);
}

bool check_gpu(const Options& options, const ops::Gpu& gpu, at::Device device) {
  ops::activate_gpu(device);
  size_t checks = 0;
  size_t passed = 0;
  for (const auto check : {ops::check_kernels, ops::check_long_sums, ops::check_attention}) {
    for (const ops::CheckResult& result : check(device, gpu.capability)) {
      ++checks;
      passed += result.passed() ? 1 : 0;
      for (const std::string& failure : ops::describe_failures({result}))
        print(options, result.name, false, fmt::format("on GPU {}, {}", gpu.index, failure));
    }
  }
  print(options, fmt::format("GPU {}", gpu.index), passed == checks,
        fmt::format("{}, sm_{}, {}; {} of {} kernel checks agree with their reference implementations", gpu.name,
                    gpu.capability, format_bytes(gpu.memory), passed, checks));
  return passed == checks;
}

// Tests every kind of transfer that a backend uses. A transfer that gives wrong values throws.
void check_links(const Options& options, Group& group, at::Device device) {
  const auto report = [&](const std::string& check, const std::string& detail) {
    if (group.size() > 1 && group.rank() == 0) print(options, check, true, detail);
  };
  const std::string links = device.is_cuda() ? "NCCL" : "ranks";
  const std::string size = format_bytes(kLinkTestBytes);
  check_all_reduces(group, device, kLinkTestBytes / 64);
  const double summing = time_all_reduce(group, device, kLinkTestBytes);
  report(links, fmt::format("{} ranks summed {} in {:.1f} ms", group.size(), size, 1000 * summing));
  const double gathering = time_all_gather(group, device, kLinkTestBytes);
  report(links + " for fsdp", fmt::format("{} ranks gathered {} in {:.1f} ms", group.size(), size, 1000 * gathering));
  check_neighbours(group, device, kLinkTestBytes);
  report(links + " for pipeline", fmt::format("neighbours sent {} each way", size));
}

// Checks this rank's GPU, and then the links between the ranks.
int check_rank(const Options& options, const Machine& machine, const World& world) {
  const at::Device device = machine.device(world);
  const bool all_passed = !device.is_cuda() || check_gpu(options, machine.gpu(world), device);
  const std::unique_ptr<Group> group = join_group(world, device);
  check_links(options, *group, device);
  if (!group->any(!all_passed)) return 0;
  throw MachineError(
      "some kernels disagree with their reference implementations. A run's self-check avoids a faulty kernel that has "
      "an alternative, and otherwise refuses to train. Try another driver, or set trainer.kernels: plain, which is "
      "slow.");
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
  } else {
    print(options, "driver", true, fmt::format("{}; {}", driver_version(), ops::describe_gpu_software()));
  }
  // A lone GPU gets two ranks if it can, so that NCCL is checked there too.
  const auto gpus = static_cast<int>(machine.gpus.size());
  const bool exclusive = gpus == 1 && machine.gpus[0].exclusive;
  const Layout layout = plan_layout(options.launch, gpus == 0 || exclusive ? 1 : std::max(gpus, 2));
  machine.require_room_for(layout.nproc);
  if (exclusive && layout.size() == 1) {
    print(options, "NCCL", true,
          "not checked: that takes two ranks, and the only GPU is in exclusive-process mode. A run on it has no need "
          "of NCCL");
  }
  return layout.needs_launcher() ? launch(layout, options.arguments, {}) : run_rank(World{}, body);
}

}  // namespace finetune
