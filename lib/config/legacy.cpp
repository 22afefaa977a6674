#include "config/legacy.h"

#include "config/settings.h"

namespace finetune {
namespace {

// From a legacy key of Ludwig's to the current key.
const Names<std::string> kRenames = {
    {"training", "trainer"},
    {"preprocessing.text", "defaults.text.preprocessing"},
    {"trainer.optimizer.params", "trainer.optimizer"},
    {"trainer.optimizer.lr", "trainer.learning_rate"},
    {"trainer.decay", "trainer.learning_rate_scheduler.decay"},
    {"trainer.decay_steps", "trainer.learning_rate_scheduler.decay_steps"},
    {"trainer.decay_rate", "trainer.learning_rate_scheduler.decay_rate"},
    {"trainer.staircase", "trainer.learning_rate_scheduler.staircase"},
    {"trainer.learning_rate_warmup_epochs", "trainer.learning_rate_scheduler.warmup_evaluations"},
    {"trainer.reduce_learning_rate_on_plateau", "trainer.learning_rate_scheduler.reduce_on_plateau"},
    {"trainer.reduce_learning_rate_on_plateau_patience", "trainer.learning_rate_scheduler.reduce_on_plateau_patience"},
    {"trainer.reduce_learning_rate_on_plateau_rate", "trainer.learning_rate_scheduler.reduce_on_plateau_rate"},
    {"trainer.reduce_learning_rate_eval_metric", "trainer.learning_rate_scheduler.reduce_eval_metric"},
    {"trainer.reduce_learning_rate_eval_split", "trainer.learning_rate_scheduler.reduce_eval_split"},
    {"model_parameters.rope_scaling.type", "model_parameters.rope_scaling.rope_type"},
    {"trainer.increase_batch_size_on_plateau_max", "trainer.max_batch_size"},
};

// Removes the key, and returns its value unless the value is null.
std::optional<Node> take(Node& root, std::string_view key) {
  std::optional<Node> value;
  if (root.has(key)) value = *root.find(key);
  root.remove(key);
  return value;
}

// Merges sections key by key. A flag overrides the file, but the file may not give one setting two values.
void merge(Node& root, const std::string& key, const Node& value, Findings& findings) {
  const Node* there = root.find(key);
  if (there != nullptr && there->is_map() && value.is_map()) {
    for (const Node& child : value.children) merge(root, join_key(key, child.name), child, findings);
  } else if (!root.has(key) || value.from_flag()) {
    root.put(key, value);  // fails only where a section is not a map, which check_keys reports
  } else if (!there->is_scalar() || there->text != value.text) {
    findings.error(value.origin,
                   fmt::format("means the same as {}, which is also given. Keep only one.", there->origin.key));
  }
}

// `backend: local` for `backend: {type: local}`.
void spell_out_types(Node& root) {
  for (const std::string key : {"backend", "adapter", "trainer.optimizer"}) {
    Node* section = root.find(key);
    if (section == nullptr || !section->is_scalar()) continue;
    const Node type = *section;
    *section = {.type = Node::Type::Map, .name = type.name, .origin = type.origin};
    section->put("type", type);
  }
}

void upgrade_split(Node& root, Findings& findings) {
  const auto probabilities = take(root, "preprocessing.split_probabilities");
  const auto stratify = take(root, "preprocessing.stratify");
  const auto force_split = take(root, "preprocessing.force_split");
  const auto& old_key = probabilities ? probabilities : stratify ? stratify : force_split;
  if (!old_key) return;
  const Node* split = root.find("preprocessing.split");
  if (split != nullptr && split->origin.key == "preprocessing.split" && !split->is_null()) {
    findings.note(old_key->origin, "replaces preprocessing.split, as in Ludwig.");
    root.remove("preprocessing.split");
  }
  if (!root.has("preprocessing.split"))
    root.put("preprocessing.split", {.type = Node::Type::Map, .origin = old_key->origin});
  if (probabilities) root.put("preprocessing.split.probabilities", *probabilities);
  if (force_split && kinds::boolean().read(*force_split) == true)
    root.put("preprocessing.split.type", Node::scalar("random", force_split->origin));
  if (!stratify) return;
  root.put("preprocessing.split.type", Node::scalar("stratify", stratify->origin));
  root.put("preprocessing.split.column", *stratify);
}

// Paged and 8-bit optimizers save memory, but an adapter's optimizer state is small anyway.
void use_plain_optimizer(Node& root, Findings& findings) {
  constexpr std::string_view kPaged = "paged_";
  Node* type = root.find("trainer.optimizer.type");
  if (type == nullptr) return;
  std::string plain = ascii_lower(type->text);
  if (plain.starts_with(kPaged)) plain.erase(0, kPaged.size());
  if (plain.ends_with("_8bit") || plain.ends_with("_32bit")) plain.erase(plain.rfind('_'));
  if (plain.size() == type->text.size()) return;
  findings.note(type->origin,
                fmt::format("{} runs as `{}`, with float32 moments on the device.", type->brief(), plain));
  type->text = plain;
}

void upgrade_values(Node& root) {
  Node* clipping = root.find("trainer.gradient_clipping");
  if (clipping != nullptr && kinds::is_word(*clipping, "null")) {
    clipping->type = Node::Type::Map;
    clipping->text.clear();
    clipping->put("clipglobalnorm", {.origin = clipping->origin});
  }
  Node* eval_batch_size = root.find("trainer.eval_batch_size");
  if (eval_batch_size != nullptr && eval_batch_size->text == "0") eval_batch_size->text = "auto";
}

// Ludwig's input features of `type: image` become prompt.image_columns. With no text among the inputs, a row is one
// exchange of a chat, whose user's turn is the pictures and any prompt.template.
void take_image_features(Node& root, const std::string& section, Findings& findings) {
  const auto key = [&](const char* name) { return join_key(section, name); };
  Node* inputs = root.find(key("input_features"));
  if (inputs == nullptr || !inputs->is_list()) return;
  Node columns{.type = Node::Type::List, .origin = inputs->origin};
  std::vector<Node> others;
  for (Node feature : inputs->children) {
    if (!feature.has("type") || !kinds::is_word(*feature.find("type"), "image") || !feature.has("name")) {
      feature.name = std::to_string(others.size());
      others.push_back(feature);
      continue;
    }
    columns.children.push_back(*feature.find(feature.has("column") ? "column" : "name"));
    for (const Node& setting : feature.children) {
      if (setting.name != "name" && setting.name != "type" && setting.name != "column")
        findings.note(setting.origin, "no effect here; the model's own processor and vision tower read a picture.");
    }
  }
  if (columns.children.empty()) return;
  inputs->children = others;
  merge(root, key("prompt.image_columns"), columns, findings);
  if (!others.empty()) return;
  root.remove(key("input_features"));
  if (root.has(key("prompt.chat"))) return;
  root.put(key("prompt.chat.user"), take(root, key("prompt.template")).value_or(Node::scalar("", columns.origin)));
}

// Adds the keys of `value` that are absent under `key`.
void fill_in(Node& root, const std::string& key, const Node& value) {
  const Node* there = root.find(key);
  if (there == nullptr || (there->is_null() && value.is_map())) {
    root.put(key, value);
  } else if (there->is_map() && value.is_map()) {
    for (const Node& child : value.children) fill_in(root, join_key(key, child.name), child);
  }
}

}  // namespace

void upgrade_forms(Node& root, Findings& findings) {
  for (const auto& [from, to] : kRenames)
    if (const auto value = take(root, from)) merge(root, to, *value, findings);
  spell_out_types(root);
  upgrade_split(root, findings);
  use_plain_optimizer(root, findings);
  upgrade_values(root);
  take_image_features(root, "", findings);
  for (size_t index = 0; root.has(fmt::format("datasets.{}", index)); ++index)
    take_image_features(root, fmt::format("datasets.{}", index), findings);
}

void name_beta(Node& root, Findings& findings) {
  if (!root.has("trainer.type")) return;
  const std::string key = fmt::format("trainer.{}_beta", ascii_lower(trim(root.find("trainer.type")->text)));
  Config config{};
  if (std::ranges::count(settings_of(config), key, &Setting::key) == 0) return;
  if (const auto beta = take(root, "trainer.beta")) merge(root, key, *beta, findings);
}

void apply_feature_defaults(Node& root, Findings& findings) {
  for (const std::string part : {"preprocessing", "encoder", "decoder", "loss"}) {
    const char* feature = part == "decoder" || part == "loss" ? "output_features.0" : "input_features.0";
    const auto value = take(root, join_key("defaults.text", part));
    if (value && root.has(feature)) fill_in(root, join_key(feature, part), *value);
    if (value && !root.has(feature)) findings.note(value->origin, "no effect, since there is no such feature.");
  }
  // Nothing is padded, so a fixed length is only a cap.
  for (const std::string feature : {"input_features.0", "output_features.0"}) {
    const auto length = take(root, feature + ".preprocessing.sequence_length");
    if (length) root.put(feature + ".preprocessing.max_sequence_length", *length);
  }
}

std::optional<OtherTool> recognise_tool(const Node& root) {
  const auto has_any = [&](std::initializer_list<const char*> keys) {
    return std::ranges::any_of(keys, [&](const char* key) { return root.has(key); });
  };
  if (has_any({"input_features", "output_features", "prompt", "datasets.0.prompt", "datasets.0.input_features"}))
    return std::nullopt;
  if (has_any({"model_name_or_path", "finetuning_type", "cutoff_len", "lora_rank"})) return OtherTool::LlamaFactory;
  if (has_any({"sequence_len", "lora_r", "micro_batch_size", "datasets.0.type", "val_set_size"}))
    return OtherTool::Axolotl;
  return std::nullopt;
}

}  // namespace finetune
