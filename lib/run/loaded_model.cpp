#include "run/loaded_model.h"

#include "engine/self_check.h"
#include "engine/setup.h"

namespace finetune {
namespace {

constexpr int64_t kLeastPassTokens = 2048;

Config forward_only(Config config, const Placement& place, int64_t longest_row) {
  const int ranks = place.world.size;
  if (std::ssize(config.backend.device_map) != ranks) config.backend.device_map.clear();
  if (ranks == 1 || config.backend.type != BackendType::Pipeline) config.backend.max_memory.clear();
  config.backend.type = BackendType::Pipeline;
  config.trainer.recompute = Recompute::Full;  // which keeps the least
  config.trainer.pass_tokens = std::max(config.trainer.pass_tokens.value_or(kLeastPassTokens), longest_row);
  check_hardware(config, place.agreed_hardware());
  return config;
}

}  // namespace

LoadedModel::LoadedModel(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_row,
                         BaseCache& bases)
    : place_(place),
      config_(forward_only(run.config_for(variant), place, longest_row)),
      setup_(setup_for(run.base(variant), config_, place.agreed_hardware())),
      adapter_(run.adapter(variant, setup_.architecture)) {
  const WeightFiles files(run.base(variant));
  untie_head(setup_, files);
  keep_narrow_embeddings(setup_, files, adapter_.layout);
  place.open_links(BackendType::Pipeline);
  choose_attention(place, config_.trainer, setup_);
  setup_.trains = false;
  setup_.attention.cudnn = false;  // its plans take longer to build than these passes to run
  const Workload workload{.longest_row = longest_row,
                          .rows = 1,
                          .mean_row = static_cast<double>(longest_row),
                          .longest_prefix = longest_row,
                          .has_reference = config_.trainer.has_reference()};
  const std::vector<int64_t> limits = place.memory_limits(config_.trainer, bases.size());
  plan_ = make_plan({config_, setup_, adapter_.layout, workload, limits, place.host_limit()});

  const Stage& stage = plan_.stage_of(place.world.rank);
  const Tensor loaded = bases.take(files, stage.setup, adapter_.layout, /*changed=*/false);
  Model& model = model_.emplace(stage.setup, adapter_.layout, place.device, stage.budget.model, nullptr, loaded);
  if (!loaded.defined()) model.load(files);
  bases.keep(model);
  if (adapter_.weights) model.parameters().copy_(adapter_.layout.read(SafetensorsFile(*adapter_.weights)));
  model.refresh_embeddings();
  model.prepare(stage.budget.slots);
  place.group->barrier();
}

}  // namespace finetune
