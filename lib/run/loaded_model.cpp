#include "run/loaded_model.h"

#include "engine/self_check.h"
#include "engine/setup.h"

namespace finetune {
namespace {

constexpr int64_t kLeastMicroBatchTokens = 2048;

Config forward_only(Config config, const Hardware& hardware, int replicas, int64_t longest_row) {
  const int ranks = hardware.ranks / replicas;
  config.backend.replicas = replicas;
  if (std::ssize(config.backend.device_map) != ranks) config.backend.device_map.clear();
  if (!config.backend.pipelined() || ranks == 1) config.backend.max_memory.clear();
  config.backend.type = BackendType::Pipeline;
  config.trainer.recompute = Recompute::Full;  // full gradient checkpointing keeps the fewest activations
  config.trainer.pass_tokens = std::max(config.trainer.pass_tokens.value_or(kLeastMicroBatchTokens), longest_row);
  check_hardware(config, hardware);
  return config;
}

Plan plan_forward(const Config& config, ModelSetup setup, const AdapterLayout& adapter, int64_t longest_row,
                  const std::vector<int64_t>& limits) {
  setup.trains = false;
  for (ops::AttentionSetup& attention : setup.attention)
    attention.cudnn = false;  // cuDNN's plans take longer to build than these forward passes to run
  const Workload workload{.longest_row = longest_row,
                          .rows = 1,
                          .mean_row = static_cast<double>(longest_row),
                          .longest_prefix = longest_row,
                          .has_reference = config.trainer.has_reference()};
  return make_plan({config, setup, adapter, workload, limits, INT64_MAX});
}

}  // namespace

int64_t LoadedModel::bytes(const TrainedRun& run, const Hardware& hardware, int64_t longest_row) {
  const Config config = forward_only(run.config_for(Variant::Tuned), hardware, /*replicas=*/1, longest_row);
  ModelSetup setup = setup_for(run.base(Variant::Tuned), config, hardware);
  const PeftAdapter adapter = run.adapter(Variant::Tuned, setup.architecture);
  follow_files(setup, WeightFiles(run.base(Variant::Tuned)));
  return plan_forward(config, setup, adapter.layout, longest_row, std::vector(hardware.ranks, int64_t{1} << 44)).peak();
}

LoadedModel::LoadedModel(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_row,
                         BaseCache& bases)
    : place_(place),
      config_(forward_only(run.config_for(variant), place.agreed_hardware(), place.world.size / place.replica().size(),
                           longest_row)),
      setup_(setup_for(run.base(variant), config_, place.agreed_hardware())),
      adapter_(run.adapter(variant, setup_.architecture)) {
  const WeightFiles files(run.base(variant));
  follow_files(setup_, files);
  keep_narrow_embeddings(setup_, files, adapter_.layout);
  place.open_links(config_.backend.mesh(place.world.size));
  choose_attention(place, config_.trainer, setup_);
  plan_ =
      plan_forward(config_, setup_, adapter_.layout, longest_row, place.memory_limits(config_.trainer, bases.size()));

  const Stage& stage = plan_.stage_of(place.world.rank);
  const Tensor loaded = bases.take(files, stage.setup, adapter_.layout, /*changed=*/false);
  Model& model = model_.emplace(stage.setup, adapter_.layout, place.device, stage.budget.model, nullptr, loaded);
  if (!loaded.defined()) model.load(files);
  bases.keep(model);
  if (adapter_.weights) model.parameters().copy_(adapter_.layout.read_peft(SafetensorsFile(*adapter_.weights)));
  model.refresh_embeddings();
  model.prepare(stage.budget.in_flight);
  check_layer(place, config_.trainer, model, adapter_.layout,
              /*generates=*/adapter_.layout.style().scalar != ScalarUse::Reward);
  place.group->barrier();
}

}  // namespace finetune
