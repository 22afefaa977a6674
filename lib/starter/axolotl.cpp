#include "base/regex.h"
#include "base/strings.h"
#include "gguf/base.h"
#include "starter/layout.h"
#include "starter/translation.h"
#include "text/tokenizers/settings.h"

namespace finetune {
namespace {

// Stanford Alpaca's prompts, to the letter, since the tokens have to be the same.
constexpr const char* kAlpaca =
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n"
    "### Response:\n";
constexpr const char* kAlpacaNoInput =
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:\n";

// One entry of a list of datasets.
class AxolotlDataset {
 public:
  // `entry` is the dataset's key and a dot.
  AxolotlDataset(Translation& theirs, std::string entry)
      : theirs_(theirs),
        entry_(std::move(entry)),
        type_(theirs.take_text(entry_ + "type")),
        has_own_type_(theirs.peek(entry_ + "type").is_object()) {}

  // The paths of the files that the datasets library would load.
  Paths paths(const std::string& usual_split) {
    const std::string path = text("path");
    Paths files;
    for (const OrderedJson& file : theirs_.peek(entry_ + "data_files"))
      files.push_back(file.is_string() ? file.get<std::string>() : "");
    if (theirs_.peek(entry_ + "data_files").is_object() || std::ranges::count(files, "") > 0) files.clear();
    if (!files.empty()) theirs_.take(entry_ + "data_files");
    const std::optional<std::string> local = theirs_.find_local(path);
    const bool is_format = path == "json" || path == "csv" || path == "parquet";
    const bool on_hub = !local && hub::is_repo_id(path) && path.find('/') != std::string::npos &&
                        !Regex::for_searching("\\.(?:jsonl?|csv|parquet|arrow|txt)$").is_found_in(path);
    std::string place = local.value_or(path);
    if (on_hub) {
      const std::string subset = files.empty() ? text("name") : "";
      const std::string revision = text("revision");
      place = "hf://" + path + (subset.empty() ? "" : "--" + subset) + (revision.empty() ? "" : "@" + revision);
    }
    // Files that are named are one split, whatever it is called.
    const bool has_splits = files.empty() && (on_hub || (local && fs::is_directory(*local)));
    for (std::string& file : files)
      file = is_format ? theirs_.find_local(file).value_or(file) : fmt::format("{}/{}", place, file);
    if (files.empty() && !place.empty()) files = {place};
    return with_splits(files, text("split", has_splits ? usual_split : ""), has_splits);
  }

  OrderedJson layout() {
    OrderedJson keys = theirs_.objective().supervised() ? supervised() : preferences();
    if (keys.contains("/prompt/chat"_json_pointer)) choose_template(keys);
    return keys;
  }

 private:
  std::string text(const std::string& key, const std::string& fallback = "") {
    return theirs_.take_text(entry_ + key, fallback);
  }

  // A split may be a sum of slices, such as train[:10%]+validation.
  static Paths with_splits(const Paths& files, const std::string& sum, bool has_splits) {
    Paths paths;
    for (const std::string& term : sum.empty() ? Paths{""} : split(sum, '+')) {
      std::string part(trim(term));
      if (!has_splits) part.erase(0, part.find('['));
      for (const std::string& file : files) paths.push_back(part.empty() ? file : fmt::format("{}#{}", file, part));
    }
    return paths;
  }

  OrderedJson unknown_type(OrderedJson stand_in) {
    theirs_.refuse(entry_ + "type",
                   "this layout is not known. `finetune init --dataset` can read the columns themselves.");
    return stand_in;
  }

  // The layout for a `type` that is a map of fields and formats.
  OrderedJson own_format() {
    const std::string instruction = text("type.field_instruction", "instruction");
    const std::string system_column = text("type.field_system");
    const std::string system_prompt = text("type.system_prompt");
    std::string system = text("type.system_format", "{system}");
    replace_all(system, "{system}", system_column.empty() ? literal(system_prompt) : template_field(system_column));
    if (system_column.empty() && system_prompt.empty()) system.clear();
    const std::string input = template_field(text("type.field_input", "input"));
    const auto write = [&](std::string format) {
      replace_all(format, "{instruction}", "{\x01}");  // its column may be called `input`
      replace_all(format, "{input}", input);
      replace_all(format, "{\x01}", template_field(instruction));
      return system + format;
    };
    const std::string full = write(text("type.format", "{instruction} {input} "));
    const std::string shorter = write(text("type.no_input_format", "{instruction} "));
    const bool has_input = full.find(input) != std::string::npos && input != template_field(instruction);
    const bool always_short = !has_input && !theirs_.peek(entry_ + "type.no_input_format").is_null();
    OrderedJson keys = template_keys(always_short ? shorter : full, instruction, text("type.field_output", "output"));
    if (has_input && shorter.find(input) == std::string::npos) keys["prompt"]["no_input_template"] = shorter;
    return keys;
  }

  // Accepts the settings that only repeat OpenAI's and ShareGPT's names, which are always read.
  void accept_usual_turns() {
    for (const char* key : {"message_property_mappings.role", "message_field_role"})
      theirs_.accept(entry_ + key, {"role", "from"});
    for (const char* key : {"message_property_mappings.content", "message_field_content"})
      theirs_.accept(entry_ + key, {"content", "value"});
    for (const auto& [role, names] : {std::pair{"user", "user|human"},
                                      {"assistant", "assistant|gpt|model"},
                                      {"system", "system"},
                                      {"tool", "tool|observation|function_response"}}) {
      const OrderedJson given = theirs_.peek(entry_ + "roles." + role);
      const auto is_known = [known = Regex(names)](const OrderedJson& name) {
        return name.is_string() && known.matches_whole(name.get<std::string>());
      };
      if (std::all_of(given.begin(), given.end(), is_known)) theirs_.take(entry_ + "roles." + role);
    }
    theirs_.accept(entry_ + "roles_to_train", {OrderedJson::array({"assistant"}), OrderedJson::array({"gpt"})});
    for (const char* key : {"train_on_eos", "train_on_eot"}) theirs_.accept(entry_ + key, {"turn"});
    theirs_.accept(entry_ + "message_field_training", {"train", "training"});
    theirs_.accept(entry_ + "message_field_training_detail", {"train_detail", "training_detail"});
    theirs_.accept(entry_ + "field_tools", {"tools"});
    theirs_.accept(entry_ + "field_system", {"system"});
  }

  OrderedJson supervised() {
    if (has_own_type_) return own_format();
    if (type_ == "chat_template" || type_ == "sharegpt") {
      accept_usual_turns();
      return chat_keys(text("field_messages", type_ == "chat_template" ? "messages" : "conversations"));
    }
    if (type_ == "completion") return document_keys(text("field", "text"));
    if (type_ == "pretrain" || (type_.empty() && entry_.starts_with("pretraining")))
      return document_keys(text("text_column", "text"));
    if (type_.empty() || type_ == "input_output") return document_keys(type_.empty() ? "input_ids" : "text");
    OrderedJson keys = template_keys(kAlpaca, "instruction", "output");
    keys["prompt"]["no_input_template"] = kAlpacaNoInput;
    return type_ == "alpaca" ? keys : unknown_type(keys);
  }

  // A type such as chatml.intel names a prompt format, and then the public dataset whose columns it reads.
  OrderedJson preferences() {
    const bool verdicts = theirs_.objective().verdicts();
    const std::string fields = has_own_type_ ? "type." : "";
    const std::string dataset = type_.substr(type_.find('.') + 1);
    const bool argilla = dataset == "argilla" && !type_.starts_with("chat_template");
    const std::string chosen =
        verdicts ? text(fields + "field_completion", "completion") : text(fields + "field_chosen", "chosen");
    const auto exchange = [&](const std::string& prompt) {
      return exchange_keys(template_field(prompt), prompt, chosen, /*chats=*/true);
    };
    const std::map<std::string, std::string> prompts = {{"intel", "question"},
                                                        {"argilla", "instruction"},
                                                        {"icr", "input"},
                                                        {"ultra", "prompt"},
                                                        {"prompt_pairs", "prompt"}};
    OrderedJson keys;
    if (has_own_type_ || type_.starts_with("user_defined") || type_.starts_with("passthrough")) {
      keys = own_preferences(fields, chosen);
    } else if (type_.starts_with("bradley_terry")) {
      keys = exchange("input");
    } else if (type_.starts_with("chat_template") || dataset == "argilla_chat") {
      accept_usual_turns();
      keys = chat_keys(text("field_messages", "messages"));
      keys["output_features"] = feature(chosen);
    } else {
      keys = prompts.contains(dataset) ? exchange(prompts.at(dataset)) : unknown_type(exchange("prompt"));
    }
    if (argilla && !verdicts)
      theirs_.differ(
          "The prompt is read from `instruction`. Axolotl would prefer a column `prompt`, `input` or `question`.");
    if (verdicts) {
      keys["trainer"]["label_column"] = text(fields + "field_label", "label");
    } else {
      keys["trainer"]["rejected_column"] = text(fields + "field_rejected", "rejected");
    }
    return keys;
  }

  // The layout for preferences in plain text, with no chat template.
  OrderedJson own_preferences(const std::string& fields, const std::string& chosen) {
    const std::string prompt = text(fields + "field_prompt", "prompt");
    std::string format = text(fields + "prompt_format", "{prompt}");
    replace_all(format, "{prompt}", template_field(prompt));
    replace_all(format, "{system}", template_field(text(fields + "field_system", "system")));
    for (const std::string side : {"chosen", "rejected", "completion"})
      theirs_.accept(entry_ + fields + side + "_format", {"{" + side + "}"});
    return template_keys(format, prompt, chosen);
  }

  // The type's own format comes first, then the dataset's setting, then the config's.
  void choose_template(OrderedJson& keys) {
    const auto nearest_key = [&](const std::string& name) {
      theirs_.take(name);
      return theirs_.peek(entry_ + name).is_null() ? name : entry_ + name;
    };
    OrderedJson& chat = keys["prompt"]["chat"];
    if (const OrderedJson variables = theirs_.take(nearest_key("chat_template_kwargs")); !variables.empty())
      chat["template_kwargs"] = variables;
    const std::string jinja = theirs_.take_text(nearest_key("chat_template_jinja"));
    std::string key = nearest_key("chat_template");
    std::string name = theirs_.take_text(key, "tokenizer_default");
    if (type_.starts_with("chatml.") || type_.starts_with("llama3.") || type_ == "bradley_terry.llama3") {
      key = entry_ + "type";
      name = type_.starts_with("chatml.") ? "chatml" : "llama3";
    } else if (!jinja.empty()) {
      const std::optional<std::string> file = theirs_.find_local(jinja);
      chat[file ? "template_file" : "template_text"] = file.value_or(jinja);
      return;
    }
    if (!name.starts_with("tokenizer_default"))
      use_chat_format(theirs_, key, name, theirs_.take_text("base_model"),
                      /*trims=*/!key.ends_with("type"), keys);
  }

  Translation& theirs_;
  std::string entry_;
  std::string type_;
  bool has_own_type_;
};

// The entries of one of Axolotl's lists of datasets. `split` applies to an entry that names none.
std::vector<Translation::Dataset> axolotl_datasets(Translation& theirs, const std::string& list,
                                                   const std::string& split) {
  std::vector<Translation::Dataset> datasets;
  for (size_t i = 0; theirs.peek(fmt::format("{}.{}", list, i)).is_object(); ++i) {
    AxolotlDataset entry(theirs, fmt::format("{}.{}.", list, i));
    datasets.push_back({entry.paths(split), entry.layout()});
    if (datasets.back().paths.empty()) throw ConfigError("{}.{}: the dataset has no path. Add one.", list, i);
  }
  return datasets;
}

void axolotl_objective(Translation& theirs) {
  const std::string method = theirs.take_text("rl");
  if (method == "ipo") {
    theirs.draft.keys["trainer"] = {{"type", "dpo"}, {"dpo_loss_type", "ipo"}};
  } else if (method == "dpo" || method == "orpo" || method == "simpo" || method == "kto") {
    theirs.draft.set("trainer.type", method);
  } else if (!method.empty()) {
    theirs.refuse(
        "rl", "this method's rewards are Python code, which cannot run here. docs/objectives.md has the rewards here.");
  } else if (theirs.take_flag("reward_model")) {
    theirs.draft.set("trainer.type", "reward");
  }
}

// Configs for models that see keep the adapter out of the tower with a pattern over the decoder's modules. Returns the
// names that the pattern matches; or nothing, if it is another kind of pattern or chooses among the layers.
std::vector<std::string> decoder_modules(const OrderedJson& targets) try {
  const std::string text = targets.is_string() ? targets.get<std::string>() : "";
  if (text.find("language_model") == std::string::npos && text.find("text_model") == std::string::npos) return {};
  std::vector<std::string> modules = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
                                      "mlp.gate_proj",    "mlp.up_proj",      "mlp.down_proj"};
  for (const std::string name : {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}) {
    if (text.find("linear_attn") != std::string::npos) modules.push_back("linear_attn." + name);
  }
  constexpr int64_t kLayers = 100;
  const Regex pattern(text);
  std::vector<std::string> names;
  for (const std::string& module : modules) {
    const int64_t matches = std::ranges::count_if(ascending(kLayers), [&](int64_t layer) {
      return std::ranges::any_of(std::array{"model.language_model", "language_model.model", "model.text_model"},
                                 [&](const char* decoder) {
                                   return pattern.matches_whole(fmt::format("{}.layers.{}.{}", decoder, layer, module));
                                 });
    });
    if (matches % kLayers != 0) return {};
    if (matches > 0) names.push_back(split(module, '.').back());
  }
  return names;
} catch (const Error&) {
  return {};
}

void axolotl_adapter(Translation& theirs) {
  const std::string kind = theirs.take_text("adapter");
  if (kind != "lora" && kind != "qlora")
    theirs.drop("adapter", "only LoRA is supported, so this config trains a LoRA adapter.");
  const bool four_bits = theirs.take_flag("load_in_4bit") || kind == "qlora";
  if (theirs.take_flag("load_in_8bit") || four_bits) theirs.draft.set("quantization.bits", four_bits ? 4 : 8);
  theirs.carry({{"lora_r", "adapter.r"},
                {"lora_alpha", "adapter.alpha"},
                {"lora_dropout", "adapter.dropout"},
                {"lora_target_parameters", "adapter.target_parameters"},
                {"lora_modules_to_save", "adapter.modules_to_save"},
                {"peft_use_dora", "adapter.use_dora"},
                {"peft_use_rslora", "adapter.use_rslora"},
                {"tokens", "model_parameters.new_tokens"},
                {"peft_trainable_token_indices", "adapter.trainable_token_indices"}});
  if (theirs.take_flag("lora_target_linear")) {  // adds every linear module but the head to the list
    const OrderedJson listed = theirs.take("lora_target_modules");
    OrderedJson targets = {"all-linear"};
    for (const OrderedJson& name : listed) {
      if (name == "lm_head" || name == "embed_tokens") targets.push_back(name);
    }
    theirs.draft.set("adapter.target_modules", "all-linear");
    theirs.carry("lora_target_modules", "adapter.target_modules", targets);
  } else if (const std::vector<std::string> names = decoder_modules(theirs.peek("lora_target_modules"));
             !names.empty()) {
    theirs.carry("lora_target_modules", "adapter.target_modules", names);
  } else {
    theirs.carry({{"lora_target_modules", "adapter.target_modules"}});
  }
  if (const std::string start = theirs.take_text("lora_model_dir"); !start.empty())
    theirs.carry("lora_model_dir", "adapter.pretrained_adapter_weights", theirs.find_local(start).value_or(start));
}

// The losses' settings. Axolotl uses TRL's trainers, with their defaults.
void axolotl_loss(Translation& theirs) {
  const std::string_view method = theirs.objective().name;  // which is also Axolotl's name
  if (method == "simpo") theirs.draft.keys["trainer"].update({{"beta", 0.1}, {"sft_weight", 1.0}});
  if (method == "orpo")
    theirs.differ("ORPO's supervised term covers the chosen answer. Axolotl's covers its prompt too.");
  theirs.carry({{"orpo_alpha", "trainer.beta"},
                {"dpo_beta", "trainer.beta"},
                {"rl_beta", "trainer.beta"},
                {"trl.beta", "trainer.beta"},
                {method == "simpo" ? "cpo_alpha" : "rpo_alpha", "trainer.sft_weight"},
                {"simpo_gamma", "trainer.simpo_gamma"},
                {"dpo_label_smoothing", "trainer.dpo_label_smoothing"},
                {"kto_desirable_weight", "trainer.desirable_weight"},
                {"kto_undesirable_weight", "trainer.undesirable_weight"}});
  theirs.accept("dpo_loss_type", {"sigmoid", OrderedJson::array({"sigmoid"})});
  if (theirs.objective().reward_model()) theirs.accept("num_labels", {1});
}

void axolotl_rows(Translation& theirs) {
  theirs.draft.set("preprocessing.global_max_sequence_length", 512);
  theirs.carry({{"sequence_len", "preprocessing.global_max_sequence_length"}});
  if (theirs.take_text("excess_length_strategy") == "truncate") {
    theirs.differ("A long row loses the middle of its longest text. In Axolotl it loses its end.");
  } else {
    theirs.draft.set("preprocessing.drop_long_rows", true);
    if (theirs.peek("excess_length_strategy") == "raise")
      theirs.drop("excess_length_strategy", "long rows are dropped, with a warning.");
  }
  if (theirs.take_flag("curriculum_sampling")) theirs.draft.set("trainer.should_shuffle", false);
  if (theirs.take("shuffle_merged_datasets") == false && theirs.peek("curriculum_sampling") != true) {
    theirs.drop("shuffle_merged_datasets",
                "Axolotl's trainer still shuffles every epoch, and so does this one. For the files' order, set "
                "trainer.should_shuffle to false.");
  }
  if (theirs.take_flag("sample_packing"))
    theirs.drop("sample_packing",
                "rows are always packed, but a batch counts rows, not packs. For as many tokens in a step, raise "
                "trainer.batch_size.");
  for (const char* key : {"chat_template", "chat_template_jinja", "chat_template_kwargs"})
    theirs.take(key);  // unused if no dataset has conversations
}

// Accepts the tokenizer's own BOS and EOS, and an EOS that ends the chat template's turns, which is learned anyway.
void axolotl_special_tokens(Translation& theirs) {
  for (const std::string name : {"bos_token", "eos_token"}) {
    const OrderedJson token = theirs.peek("special_tokens." + name);
    if (!token.is_string()) continue;
    const Config config = theirs.draft.check().config;
    const tokenizers::Settings own(fetch_base(config.base_model, ModelFiles::Description).folder);
    const bool ends_turns =
        name == "eos_token" && config.prompt.chat &&
        config.prompt.chat->template_text.value_or("").find(token.get<std::string>()) != std::string::npos &&
        std::ranges::count(own.added_tokens, token.get<std::string>(), &tokenizers::AddedToken::content) > 0;
    if (ends_turns || (own.named_tokens.contains(name) && token == own.named_tokens.at(name)))
      theirs.take("special_tokens." + name);
  }
}

// Axolotl rounds the warm-up down. Its default is 3% of the run, up to 100 steps.
void axolotl_schedule(Translation& theirs) {
  carry_schedule(theirs, "lr_scheduler", "cosine");
  if (theirs.peek("lr_scheduler") == "constant") return;
  OrderedJson& scheduler = theirs.draft.keys["trainer"]["learning_rate_scheduler"];
  scheduler["warmup_rounding"] = "down";
  if (theirs.peek("warmup_steps").is_null() && theirs.peek("warmup_ratio").is_null())
    scheduler.update({{"warmup_fraction", 0.03}, {"max_warmup_updates", 100}});
}

}  // namespace

void translate_axolotl(Translation& theirs) {
  axolotl_objective(theirs);
  std::vector<Translation::Dataset> datasets = axolotl_datasets(theirs, "datasets", "train");
  extend(datasets, axolotl_datasets(theirs, "pretraining_dataset", "train"));
  theirs.accept("tokenizer_config", {theirs.peek("base_model")});
  theirs.set_model_and_data("base_model", "revision_of_model", datasets,
                            axolotl_datasets(theirs, "test_datasets", "test"));
  theirs.hold_out("val_set_size");
  axolotl_adapter(theirs);
  axolotl_rows(theirs);
  axolotl_special_tokens(theirs);
  axolotl_loss(theirs);
  theirs.draft.keys["trainer"].update({{"epochs", 1}, {"learning_rate", 2e-4}});
  if (theirs.peek("learning_rate").is_null()) theirs.differ("Axolotl requires a learning_rate. Here it is 0.0002.");
  theirs.carry({{"micro_batch_size", "trainer.batch_size"},
                {"batch_size", "trainer.effective_batch_size"},
                {"evals_per_epoch", "trainer.checkpoints_per_epoch"},
                {"early_stopping_patience", "trainer.early_stop"}});
  carry_optimizer(theirs, "optimizer", "num_epochs");
  axolotl_schedule(theirs);
}

}  // namespace finetune
