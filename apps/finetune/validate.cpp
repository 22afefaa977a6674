#include "commands.h"
#include "config/dump.h"
#include "config_source.h"
#include "engine/setup.h"
#include "gguf/base.h"
#include "ranks.h"
#include "train/speed.h"

namespace finetune {
namespace {

// With --max_length the rows are synthetic, and say nothing of the schedule, the sharing or the duration.
void print_plan(const Options& options, const Job& job, const Plan& plan, const GlobalBatch& size,
                const std::function<bool(const std::string&)>& is_device) {
  const SharingForecast sharing = job.forecast_sharing(size, plan);
  OrderedJson json = plan_to_json(plan);
  json["balance"] = job.balance(size);
  json["sharing"] = sharing.json;
  std::string text = describe_plan(plan);
  if (!options.max_length) {
    job.schedule(size).note_surprises();
    text += "\n" + sharing.description;
    if (const auto duration = forecast_duration(job, plan, size, is_device)) {
      json["duration_s"] = duration->seconds;
      text += "\n" + duration->description;
    }
  }
  fmt::print("{}\n", options.json ? dump_json(json) : text);
  if (size.replicas > 1 && !options.max_length)
    log::info("load balance: ranks compute {:.1f}% of the time, and else wait for the one with the longest rows",
              100 * json["balance"].get<double>());
}

int run_plan(const Options& options, const Config& config) {
  const TrainerConfig& trainer = config.trainer;
  const std::optional<Card>& card = options.card;
  const bool cpu = !card && choose_device(options, config) == DeviceChoice::Cpu;
  if (card && options.device == DeviceChoice::Cpu)
    throw ConfigError("--gpu cannot be combined with --device cpu. Remove one.");
  if (!options.max_length && config.data_paths().empty()) {
    throw ConfigError("There is no data to plan for. Pass --dataset FILE, or --max_length N for rows of that length.");
  }
  const Machine machine = Machine::survey(cpu || card ? DeviceChoice::Cpu : DeviceChoice::Auto, options.gpus);
  const Layout layout = plan_layout(options.launch, count_devices(machine));
  machine.require_room_for(layout.nproc);
  const World world{.size = layout.size(), .local_size = layout.nproc};

  // With a limit and no GPU, the plan is for a GPU elsewhere.
  const bool capped = card || trainer.memory_limit || !config.backend.max_memory.empty();
  const bool elsewhere = machine.gpus.empty() && !cpu && capped;
  if (machine.gpus.empty() && options.device == DeviceChoice::Cuda && !capped) {
    throw ConfigError(
        "there is no GPU here to plan for. Name one, as in --gpu H100, or give its size, as in --set "
        "trainer.memory_limit=24GiB.");
  }
  constexpr int64_t kUnlimited = int64_t{1} << 44;
  const Hardware hardware =
      elsewhere ? Hardware{true, card ? card->compute_capability : 90, world.size} : machine.hardware(world.size);
  Config checked = config;
  checked.trainer.use_gpu.reset();  // a plan may be made on another machine than the run's
  check_hardware(checked, hardware);
  if (!machine.gpus.empty()) ops::activate_gpu(machine.device(world));
  const int64_t limit = card        ? memory_limit_on(*card, trainer)
                        : elsewhere ? trainer.memory_limit.value_or(kUnlimited)
                                    : machine.memory_limit(world, machine.ranks_to_a_device(world), trainer);

  const Job job(config, fetch_base(config.base_model, ModelFiles::Description).folder, hardware, std::time(nullptr),
                read_history(config).rows, options.max_length);
  job.report_rows_left_out(/*begun=*/false);
  job.report_pictures();
  const GlobalBatch size = resolve_global_batch(config, world.size);
  const Plan plan = job.plan(size, std::vector(world.size, limit),
                             equal_hosts(world.size, layout.nproc, elsewhere ? kUnlimited : host_memory_limit()));
  log::info("planned for {} x {} in {}, with {} rows per step over all ranks", world.size,
            card           ? card->name
            : hardware.gpu ? "GPU"
                           : "CPU",
            name_of(job.setup.precision()), size.rows);
  print_plan(options, job, plan, size, [&](const std::string& device) {
    return card ? card->is_called(device) : !elsewhere && device == device_name(machine);
  });
  return 0;
}

}  // namespace

int run_validate(const Options& options) {
  Config config = load_config(completed(options.config, options.plan ? Network::Allowed : Network::Forbidden));
  if (options.max_length) config.datasets.clear();  // a mixture's weights do not apply to synthetic rows
  if (options.plan) return run_plan(options, config);
  if (std::error_code unreachable; fs::exists(config.base_model, unreachable)) {
    const fs::path folder = fetch_base(config.base_model, ModelFiles::Description).folder;
    check_against_base(config, read_architecture(folder, config.model_parameters));
  }
  fmt::print("{}", options.json ? dump_json(config_to_json(config)) + "\n" : config_to_yaml(config));
  log::info("The config is valid.");
  return 0;
}

}  // namespace finetune
