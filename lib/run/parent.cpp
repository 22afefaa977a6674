#include "run/parent.h"

#include "adapter/peft.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/kinds.h"
#include "config/yaml.h"
#include "hub/hub.h"
#include "run/run_directory.h"

namespace finetune {
namespace {

OrderedJson read_ordered(const fs::path& file) {
  return parse_ordered_json(read_file(file, 16, "a config"), file.string());
}

// The keys that fix an adapter's shape or scale, each with the value that adapter_config.json gives it.
OrderedJson fixed_settings(const OrderedJson& peft) {
  const auto value = [&](const char* key, const OrderedJson& otherwise) {
    return at_key(peft, key).is_null() || peft[key].empty() ? otherwise : peft[key];
  };
  OrderedJson saved;
  for (const OrderedJson& path : value("modules_to_save", {})) {
    for (const char* module : {"embed_tokens", "lm_head"})
      if (json_as_text(path).ends_with(module)) saved.push_back(module);
  }
  OrderedJson settings = {{"r", value("r", 8)},
                          {"alpha", value("lora_alpha", 8)},
                          {"use_rslora", value("use_rslora", false)},
                          {"use_dora", value("use_dora", false)},
                          {"rank_pattern", value("rank_pattern", {})},
                          {"alpha_pattern", value("alpha_pattern", {})},
                          {"modules_to_save", saved}};
  if (!value("target_parameters", {}).is_null()) settings["dropout"] = 0;
  return settings;
}

// Adds the parent's values to a config's source, as overrides.
class Heir {
 public:
  Heir(ConfigSource source, Node root, Findings findings, const fs::path& adapter)
      : source_(std::move(source)),
        root_(std::move(root)),
        findings_(std::move(findings)),
        adapter_(adapter),
        peft_(read_ordered(adapter / kAdapterConfigFile)),
        run_(run_that_made(adapter)) {
    if (!run_) return;
    stored_ = read_ordered(*run_ / RunDirectory::kHyperparameters);
    if (const fs::path file = run_->parent_path() / "description.json"; fs::exists(file))
      description_ = read_ordered(file);
  }

  ConfigSource inherit() && {
    source_.inheritance.emplace();
    inherit_base();
    if (run_) {
      inherit_model_settings();
      inherit_chat_templates();
    }
    inherit_adapter();
    findings_.throw_if_errors();
    if (!inherited_.empty())
      source_.notes.push_back(fmt::format("from {}: {}.", run_.value_or(adapter_).string(), join(inherited_)));
    return std::move(source_);
  }

 private:
  // Null counts as given, for the key or for a section above the key.
  bool is_given(const std::string& key) const {
    for (std::string_view part = key; !part.empty(); part = parent_key(part)) {
      const Node* node = root_.find(part);
      const auto removes = [&](const Override& change) { return change.key == part && change.removes(); };
      if ((node != nullptr && (part == key || node->is_null())) || std::ranges::any_of(source_.overrides, removes))
        return true;
    }
    return false;
  }

  void set(const std::string& key, const OrderedJson& value) {
    source_.overrides.push_back({key, kinds::to_node(value), "the parent run"});
  }

  void take(const std::string& key, const OrderedJson& value) {
    set(key, value);
    inherited_.push_back(key);
  }

  void take_unless_given(const std::string& key) {
    if (!at_key(stored_, key).is_null() && !is_given(key)) take(key, at_key(stored_, key));
  }

  void inherit_base() {
    if (root_.has("base_model")) return;
    OrderedJson base = run_ ? at_key(stored_, "base_model") : at_key(peft_, "base_model_name_or_path");
    const OrderedJson commit = run_ ? at_key(description_, "base_model_commit") : at_key(peft_, "revision");
    if (base.is_string() && commit.is_string() && !fs::exists(json_as_text(base)))
      base = split_hub_name(base).id + "@" + json_as_text(commit);
    if (run_ && fs::exists(*run_ / RunDirectory::kChangedBase)) base = (*run_ / RunDirectory::kChangedBase).string();
    if (base.is_string()) take("base_model", base);
  }

  void inherit_model_settings() {
    for (const char* key :
         {"quantization.bits", "quantization.bnb_4bit_quant_type", "quantization.bnb_4bit_use_double_quant",
          "model_parameters.new_tokens", "preprocessing.image_processor_kwargs"})
      take_unless_given(key);
    if (!at_key(stored_, "model_parameters.rope_scaling.rope_type").is_null())
      take_unless_given("model_parameters.rope_scaling");
  }

  void inherit_chat_templates() {
    const auto names_template = [](const std::string& chat, const auto& has) {
      return std::ranges::any_of(std::array{".template_file", ".template_text", ".template_from"},
                                 [&](const char* key) { return has(chat + key); });
    };
    const bool has_own =
        names_template("prompt.chat", [&](const std::string& key) { return !at_key(stored_, key).is_null(); });
    const std::optional<fs::path> kept = has_own ? RunDirectory::kept_template(run_.value(), adapter_) : std::nullopt;
    source_.inheritance = {kept};
    std::vector<std::string> chats = {"prompt.chat"};
    for (size_t index = 0; root_.has(fmt::format("datasets.{}", index)); ++index)
      chats.push_back(fmt::format("datasets.{}.prompt.chat", index));
    for (const std::string& chat : chats) {
      if (!root_.has(chat)) continue;
      if (kept && !names_template(chat, [&](const std::string& key) { return is_given(key); }))
        take(chat + ".template_file", kept->string());
      const OrderedJson variables = at_key(stored_, "prompt.chat.template_kwargs");
      if (!variables.is_null() && !is_given(chat + ".template_kwargs")) take(chat + ".template_kwargs", variables);
    }
  }

  void refuse(const std::string& key, const OrderedJson& given, const OrderedJson& own) {
    findings_.error(origin_of(root_, key), fmt::format("is {}, but the adapter that the run starts from has {}, which "
                                                       "cannot change. Remove the key, or train a new adapter.",
                                                       dump_json(given), dump_json(own)));
  }

  // The parent's own config is always accepted: PiSSA doubles the stored rank, and one scale replaces alpha_pattern's.
  void inherit_adapter() {
    const Config config = check_config(source_).config;
    const OrderedJson given = config_to_json(config);
    const auto conflicts = [&](const std::string& key, const OrderedJson& own) {
      const auto same = [&](const OrderedJson& other) {
        const Json value = at_key(given, key);
        const Json wanted = other;
        return value == wanted || (value.is_array() && wanted.is_array() && std::ranges::is_permutation(value, wanted));
      };
      return root_.has(key) && !same(own) && !(run_ && same(at_key(stored_, key)));
    };
    const OrderedJson fixed = fixed_settings(peft_);
    for (const auto& [name, own] : fixed.items()) {
      if (conflicts("adapter." + name, own)) refuse("adapter." + name, given["adapter"][name], own);
      set("adapter." + name, own);
    }
    if (conflicts("adapter.init_lora_weights", "default"))
      findings_.error(origin_of(root_, "adapter.init_lora_weights"),
                      "cannot apply to an adapter that is already trained. Remove the key.");
    if (constexpr const char* kKey = "adapter.trainable_token_indices";
        conflicts(kKey, at_key(peft_, "trainable_token_indices")))
      refuse(kKey, at_key(given, kKey), at_key(peft_, "trainable_token_indices"));
    if (!root_.has("adapter.dropout") && config.trainer.objective().supervised())
      set("adapter.dropout", peft_.value("lora_dropout", OrderedJson(0)));

    // Whether given targets are the adapter's depends on the model, and so the Job checks them.
    const bool stored_is_true = run_ && (at_key(stored_, "adapter.pretrained_adapter_weights").is_null() ||
                                         description_.value("inherits", false));
    for (const std::string name : {"target_modules", "target_parameters"}) {
      const OrderedJson own = stored_is_true ? at_key(stored_, "adapter." + name) : at_key(peft_, name);
      if (!root_.has("adapter." + name) && (own.is_array() || own == "all-linear")) set("adapter." + name, own);
    }
    check_new_tokens(config.model_parameters.new_tokens);
  }

  // A token's id follows from its place in the list.
  void check_new_tokens(const std::vector<std::string>& given) {
    constexpr const char* kKey = "model_parameters.new_tokens";
    const OrderedJson own = at_key(stored_, kKey);
    if (!own.is_array() || std::mismatch(own.begin(), own.end(), given.begin(), given.end()).first == own.end()) return;
    findings_.error(
        origin_of(root_, kKey),
        fmt::format("must start with the parent run's tokens, {}. Add those, or leave the key out.", dump_json(own)));
  }

  ConfigSource source_;
  Node root_;  // as given
  Findings findings_;
  fs::path adapter_;
  OrderedJson peft_;
  std::optional<fs::path> run_;  // the parent's `model` folder
  OrderedJson stored_;           // the parent's config
  OrderedJson description_ = OrderedJson::object();
  std::vector<std::string> inherited_;
};

}  // namespace

std::optional<fs::path> run_that_made(const fs::path& weights) {
  if (!fs::is_directory(weights)) return std::nullopt;
  const fs::path folder = fs::canonical(weights);
  const bool named = folder.filename() == RunDirectory::kWeights || folder.filename() == RunDirectory::kAdapterIfMerged;
  return named && fs::exists(folder.parent_path() / RunDirectory::kHyperparameters)
             ? std::optional(folder.parent_path())
             : std::nullopt;
}

// An adapter that cannot be found here gets its error when the run loads the adapter.
ConfigSource inherit_from_parent(ConfigSource source, Network network) {
  const Findings findings(source.text ? source.name : source.file);
  Findings ignored = findings;  // check_config reports these
  Node root = read_config_tree(source, ignored);
  const Node* given = root.find("adapter.pretrained_adapter_weights");
  if (given == nullptr || !given->is_scalar() || kinds::is_word(*given, "null")) return source;
  const std::string name =
      kinds::folder_or_hub_id(source.text ? fs::path() : config_folder(source.file)).read(*given).value_or("");
  if (!fs::exists(fs::path(name) / kAdapterConfigFile) && network == Network::Forbidden) return source;
  const fs::path adapter = fetch_adapter(name).folder;
  return Heir(std::move(source), std::move(root), findings, adapter).inherit();
}

}  // namespace finetune
