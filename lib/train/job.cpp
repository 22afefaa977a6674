#include "train/job.h"

#include <algorithm>

#include "base/log.h"
#include "hub/hub.h"

namespace finetune {
namespace {

PeftAdapter adapter_for(const Config& config, const Architecture& model) {
  const auto& pretrained = config.adapter.pretrained_adapter_weights;
  PeftAdapter adapter =
      pretrained ? read_adapter(fetch_adapter(*pretrained).folder, model) : new_adapter(config.adapter, model);
  adapter.config["base_model_name_or_path"] = config.base_model;
  return adapter;
}

Packer packer_for(const Examples& examples, const Config& config, const Architecture& model) {
  // Where a row's length changes its rotation, rows have no prefix in common.
  const bool shareable =
      std::ranges::all_of(model.ropes, [&](const Rope& rope) { return longest_row(examples) <= rope.usual_length; });
  return {examples, config.trainer.share_prefix && shareable, row_cost(model)};
}

}  // namespace

Job::Job(const Config& config, const fs::path& folder, const Hardware& hardware, std::time_t date)
    : config(config),
      setup(setup_for(read_architecture(folder), config, hardware)),
      adapter(adapter_for(config, setup.architecture)) {
  const Architecture& model = setup.architecture;
  const Splits splits = load_splits(config, {folder, model.vocabulary, model.context, date});
  training = packer_for(splits.training, config, model);
  validation = packer_for(splits.validation, config, model);
  test = packer_for(splits.test, config, model);
}

Plan Job::plan(const UpdateSize& size, const std::vector<int64_t>& limits, int64_t host_limit) const {
  const Examples& rows = training.examples();
  const int replicas = count_replicas(config.backend, static_cast<int>(limits.size()));
  Workload workload{.mean_row = (static_cast<double>(rows.tokens()) / static_cast<double>(rows.size())) -
                                static_cast<double>(training.shared_prefix()),
                    .rows = (std::min(size.rows, rows.size()) + replicas - 1) / replicas,
                    .shared_prefix = training.shared_prefix(),
                    .deterministic = config.trainer.deterministic};
  for (const Packer* split : {&training, &validation, &test}) {
    workload.longest_row = std::max(workload.longest_row, longest_row(split->examples()));
    workload.any_prefix_shared = workload.any_prefix_shared || split->shared_prefix() > 0;
  }
  if (config.trainer.pass_tokens.value_or(workload.longest_row) < workload.longest_row) {
    log::note("trainer.pass_tokens is raised to {}, which the longest row needs.", workload.longest_row);
  }
  return make_plan({config, setup, adapter.layout, workload, limits, host_limit});
}

int count_replicas(const BackendConfig& backend, int ranks) {
  return backend.type == BackendType::Pipeline ? 1 : ranks;
}

}  // namespace finetune
