#pragma once

#include <set>

#include "arch/architecture.h"
#include "config/config.h"

// Which of a model's weights an adapter's target_modules and target_parameters select, by PEFT's rules.
namespace finetune {

// Something that LoRA can adapt. Paths are as PEFT sees the model.
struct LoraTarget {
  std::string module;     // under which PEFT stores the adapter's tensors
  std::string parameter;  // the module's weight, or a projection of all the experts
  ModuleRole role = ModuleRole::Linear;
  int64_t layer = -1;  // -1 for the head

  // target_modules can name only what Transformers makes a Linear.
  bool is_linear() const { return role == ModuleRole::Linear || role == ModuleRole::Gate; }
};

// One for each of the projection's modules; but all of its experts are one target.
std::vector<LoraTarget> targets_of(const Architecture& model, int64_t layer, const Projection& projection);
inline LoraTarget head_target() { return {"lm_head", "lm_head.weight"}; }

// Whether the name is the path, or its end from a dot on.
bool names_path(const std::string& name, const std::string& path);

// The settings with every target named outright, so that PEFT would select the same weights and change nothing. That
// expands the default and `all-linear`, and turns experts that are named as modules into parameters.
AdapterConfig with_explicit_targets(AdapterConfig settings, const Architecture& model);

// Selects targets by such settings, and remembers which of their names were used.
class TargetSelector {
 public:
  TargetSelector(const AdapterConfig& settings, const Architecture& model) : settings_(settings), model_(model) {}

  // The path that rank_pattern and alpha_pattern are matched with, if the target is selected.
  std::optional<std::string> select(const LoraTarget& target);
  // A name that has selected nothing is a ConfigError.
  void refuse_unused() const;

 private:
  const AdapterConfig& settings_;
  const Architecture& model_;
  std::set<std::string> used_modules_;
  std::set<std::string> used_parameters_;
};

}  // namespace finetune
