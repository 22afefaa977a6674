#include "adapter/targets.h"

#include "base/strings.h"
#include "config/compatibility.h"

namespace finetune {
namespace {

using Names = std::vector<std::string>;

std::string last_name(const std::string& path) { return split(path, '.').back(); }

void add_once(Names& names, const std::string& name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

// The short names of the layers' linear modules, such as q_proj.
Names linear_names(const Architecture& model) {
  Names names;
  for (const Projection& projection : model.projections()) {
    if (!LoraTarget{.role = projection.role}.is_linear()) continue;
    for (const Module& module : projection.modules) add_once(names, last_name(module.name));
  }
  return names;
}

// The parameter of the router, or of a projection of the experts, within its layer.
std::string parameter_of(const Projection& projection) {
  return projection.role == ModuleRole::Experts ? projection.stack.parameter
                                                : projection.modules.front().in_peft() + ".weight";
}

// The projections that only target_parameters reaches, once each.
std::vector<Projection> parameter_projections(const Architecture& model) {
  std::vector<Projection> found;
  for (const Projection& projection : model.projections()) {
    if (!LoraTarget{.role = projection.role}.is_linear() && std::ranges::count(found, projection) == 0)
      found.push_back(projection);
  }
  return found;
}

// Whether PEFT would take a target of that name for the experts or the router, which were modules in Transformers 4.
bool is_rewritten(const Architecture& model, const std::string& name) {
  return model.naming.peft_rewrites_targets &&
         std::ranges::any_of(parameter_projections(model), [&](const Projection& projection) {
           return std::ranges::any_of(projection.modules,
                                      [&](const Module& module) { return last_name(module.name) == last_name(name); });
         });
}

// Every linear module and every expert, but no router or gate. A dense layer's MLP may bear the experts' names, and is
// then named by its weights.
void expand_all_linear(AdapterConfig& settings, const Architecture& model) {
  std::erase(settings.target_modules, "all-linear");
  Names modules;
  for (const Projection& projection : model.projections()) {
    if (projection.role == ModuleRole::Experts) add_once(settings.target_parameters, parameter_of(projection));
    if (projection.role != ModuleRole::Linear) continue;
    for (const Module& module : projection.modules) {
      is_rewritten(model, module.name) ? add_once(settings.target_parameters, module.name + ".weight")
                                       : add_once(modules, last_name(module.name));
    }
  }
  settings.target_modules.insert(settings.target_modules.begin(), modules.begin(), modules.end());
}

// Gate and up share one A, and so get twice the rank and alpha.
void rewrite_modules(AdapterConfig& settings, const Architecture& model) {
  for (const Projection& projection : parameter_projections(model)) {
    Names named;
    Names all;
    for (const Module& module : projection.modules) {
      const auto names_module = [&](const std::string& name) { return last_name(name) == last_name(module.name); };
      all.push_back(last_name(module.name));
      if (std::erase_if(settings.target_modules, names_module) > 0) named.push_back(all.back());
    }
    if (named.empty()) continue;
    if (named != all) {
      throw ConfigError("adapter.target_modules: the experts' {} are one weight. Name both, or neither.",
                        join(all, " and "));
    }
    add_once(settings.target_parameters, parameter_of(projection));
    if (all.size() == 1) continue;
    settings.rank_pattern.emplace_back(last_name(parameter_of(projection)), 2 * static_cast<double>(settings.r));
    settings.alpha_pattern.emplace_back(last_name(parameter_of(projection)), 2 * settings.alpha);
  }
}

// The last names of the vision tower's and its connector's modules, but for those that a decoder's have too.
Names names_in_tower(VisionSpec::Tower tower) {
  using enum VisionSpec::Tower;
  if (tower == Qwen) {
    return {"patch_embed", "pos_embed",  "blocks",     "attn",   "qkv",
            "proj",        "linear_fc1", "linear_fc2", "merger", "deepstack_merger_list"};
  }
  if (tower == Gemma4)
    return {"patch_embedder", "input_proj", "position_embedding_table", "encoder", "linear", "embedding_projection"};
  Names names = {"vision_model", "patch_embedding", "position_embedding", "encoder", "out_proj", "fc1", "fc2"};
  if (tower == Gemma3) names.emplace_back("mm_input_projection_weight");
  if (tower == Idefics3) names.insert(names.end(), {"modality_projection", "proj"});
  return names;
}

// For a name that selects nothing in the decoder.
bool lies_in_tower(const Architecture& model, const std::string& name) {
  Names known = model.vision ? names_in_tower(model.vision->tower) : Names();
  known.insert(known.end(), model.naming.towers.begin(), model.naming.towers.end());
  return std::ranges::any_of(split(name, '.'),
                             [&](const std::string& part) { return std::ranges::count(known, part) > 0; });
}

}  // namespace

std::vector<LoraTarget> targets_of(const Architecture& model, int64_t layer, const Projection& projection) {
  if (projection.role == ModuleRole::Experts) {
    const std::string parameter = model.module_path(layer, projection.stack.parameter);
    return {{parameter.substr(0, parameter.rfind('.')), parameter, projection.role, layer}};
  }
  std::vector<LoraTarget> targets;
  for (const Module& module : projection.modules) {
    const std::string path = model.module_path(layer, module.in_peft());
    targets.push_back({path, path + ".weight", projection.role, layer});
  }
  return targets;
}

bool names_path(const std::string& name, const std::string& path) { return path == name || path.ends_with("." + name); }

AdapterConfig with_explicit_targets(AdapterConfig settings, const Architecture& model) {
  if (std::ranges::count(settings.target_modules, "all-linear") > 0) {
    expand_all_linear(settings, model);
  } else if (settings.target_modules.empty()) {
    // PEFT has no default modules for a mixture of experts.
    if (settings.target_parameters.empty() || model.experts().count == 0)
      settings.target_modules = model.default_targets;
  } else if (model.naming.peft_rewrites_targets) {
    rewrite_modules(settings, model);
  }
  if (const auto conflicts = conflicts_with_parameters(settings); !conflicts.empty()) {
    throw ConfigError(
        "{}: cannot be combined with an adapter on the experts, which adapter.target_modules selects here as the "
        "target_parameters {}. {}, or name only attention's modules.",
        conflicts.front().first, join(settings.target_parameters), conflicts.front().second);
  }
  return settings;
}

std::optional<std::string> TargetSelector::select(const LoraTarget& target) {
  const auto is_named = [](const Names& names, const std::string& path, std::set<std::string>& used) {
    bool named = false;
    for (const std::string& name : names) {
      if (!names_path(name, path)) continue;
      used.insert(name);
      named = true;
    }
    return named;
  };
  const bool as_module = target.is_linear() && is_named(settings_.target_modules, target.module, used_modules_);
  if (target.layer < 0 || !is_named(settings_.target_parameters, target.parameter, used_parameters_))
    return as_module ? std::optional(target.module) : std::nullopt;
  if (!as_module) return target.parameter;
  throw ConfigError("adapter.target_parameters: {} is also adapted by target_modules. Name the weight only once.",
                    target.parameter);
}

void TargetSelector::refuse_unused() const {
  const auto unused = [&](const char* key, Names names, const std::set<std::string>& used) {
    std::erase_if(names, [&](const std::string& name) { return used.contains(name); });
    Names frozen = names;
    std::erase_if(frozen, [&](const std::string& name) { return !lies_in_tower(model_, name); });
    if (frozen.empty()) return join(names);
    throw ConfigError(
        "adapter.{}: the model's tower, with its connector, is frozen, so {} cannot be adapted. Name only the "
        "decoder's modules, such as {}.",
        key, join(frozen), join(linear_names(model_)));
  };
  Names parameters;
  for (const Projection& projection : parameter_projections(model_)) add_once(parameters, parameter_of(projection));
  if (const std::string names = unused("target_modules", settings_.target_modules, used_modules_); !names.empty()) {
    throw ConfigError(
        "adapter.target_modules: a {} model has no module {} to adapt. Choose from {}, lm_head, or all-linear. "
        "adapter.modules_to_save trains embed_tokens.{}",
        model_.family, names, join(linear_names(model_)),
        parameters.empty() ? "" : fmt::format(" adapter.target_parameters takes {}.", join(parameters)));
  }
  if (const std::string names = unused("target_parameters", settings_.target_parameters, used_parameters_);
      !names.empty()) {
    parameters.push_back(
        fmt::format("the weight of a layer's linear module, as in {}.weight", linear_names(model_)[0]));
    throw ConfigError("adapter.target_parameters: a {} model has no parameter {} to adapt. Choose {}.", model_.family,
                      names, join(parameters, ", or "));
  }
}

}  // namespace finetune
