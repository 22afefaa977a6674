#include "starter/translation.h"

#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "config/kinds.h"
#include "config/legacy.h"
#include "config/yaml.h"
#include "data/read/sources.h"
#include "starter/layout.h"

namespace finetune {
namespace {

// Speed-ups and housekeeping of either tool, which need no key here.
constexpr const char* kNeedless =
    "^(?:.*flash_att.*|(?:sdp|xformers|eager)_attention|attn_implementation|(?:gradient|activation)_checkpointing.*|"
    ".*liger.*|.*unsloth.*|cut_cross_entropy|lora_.*_kernel|torch_compile.*|tf32|bf16|fp16|bfloat16|float16|"
    "eval_sample_packing|pad_to_sequence_len|group_by_length|dataset_prepared_path|dataset_(?:processes|num_proc)|"
    ".*num_workers|dataloader_.*|overwrite_.*|ddp_.*|local_rank|logging_steps|plot_loss|do_train|do_eval|debug|strict|"
    "trust_remote_code|(?:model|tokenizer)_type|is_.*_derived_model|base_model_config|save_.*|saves_per_epoch|"
    "eval_(?:strategy|table_size|max_new_tokens|batch_size)|evaluation_strategy|per_device_eval_batch_size|"
    "special_tokens\\.(?:pad|unk)_token|eot_tokens|.*\\.(?:ds_type|trust_remote_code)|remove_unused_columns|"
    "precompute_ref_log_probs|sample_packing_.*|preprocessing_batch_size|resize_token_embeddings_to_32x|resize_vocab|"
    "processor_type|is_multimodal|skip_prepare_dataset|freeze_(?:vision_tower|multi_modal_projector|mm_modules)|"
    "image_m(?:ax|in)_pixels|video_.*|audio_sampling_rate)$";

// Keys that shape the rows or the loss. Neither tool's list is closed, so these go by the words in a name.
constexpr const char* kShapesResult =
    "^(?:test_datasets|datasets|pretraining_dataset|trl|special_tokens)\\b|^(?:rl|dpo|kto|orpo|cpo|rpo|simpo|pref|ld|"
    "kd|ref|reward|moe)_|"
    "train_on|mask|loss|smoothing|template|prompt|system|roles|tool_format|sampl|dedup|interleave|mix_strategy|"
    "shards?$|tokenizer|tokenized|tokens|_len$|length|rope|aux_|create_new_adapter|use_dft|process_reward|num_labels|"
    "overrides_of_model_config|^model_config|pan_and_scan|freeze_language_model";
// Keys that match kShapesResult, but only monitor or report.
constexpr const char* kOnlyWatches =
    "watchdog|^wandb_|^include_|tokenizer_use_fast|use_fast_tokenizer|^eval_|^do_sample$|max_new_tokens";

bool is_among(const char* keys, const std::string& key) { return Regex::for_searching(keys).is_found_in(key); }

struct Advice {
  const char* keys;  // a regular expression
  const char* text;
};

constexpr std::array kAdvice = {
    Advice{"^output_dir$", "pass --run_directory to `train`."},
    Advice{"resume", "pass --resume to `train`, which reads only its own checkpoints."},
    Advice{"^(?:wandb_|use_wandb|report_to|run_name)",
           "every run writes TensorBoard's files, which Weights & Biases can sync; or pass --mlflow."},
    Advice{"mlflow", "pass --mlflow to `train`."},
    Advice{"^(?:hub_|push_)", "upload the adapter with `hf upload`."},
    Advice{"^(?:deepspeed|fsdp)", "every local GPU is used anyway. To shard the base, set backend.type to fsdp."},
    Advice{"^eval_steps$", "set trainer.steps_per_checkpoint, which counts batches."},
    Advice{"^image_(?:size|resize_algorithm)$",
           "only the model's own processor resizes a picture. preprocessing.image_processor_kwargs sets its limits."},
    Advice{"freeze_language_model", "only the language model can be adapted."},
    Advice{"special_tokens", "the tokenizer's own are used. For more, set model_parameters.new_tokens."},
    Advice{"train_on|mask_history",
           "here each answer is learned, with the token that ends it, and nothing else. docs/conversations.md has the "
           "marks that rows can carry."},
    Advice{"", "there is no such setting."}};

bool says_nothing(const OrderedJson& value) {
  return value.is_string() ? value.get<std::string>().empty() : value.empty();  // null is empty too
}

}  // namespace

OrderedJson Translation::peek(const std::string& key) const {
  const OrderedJson* value = &theirs_;
  for (const std::string& name : split(key, '.')) {
    const bool indexed = value->is_array() && name.find_first_not_of("0123456789") == std::string::npos;
    if (indexed ? std::stoul(name) >= value->size() : !value->contains(name)) return nullptr;
    value = indexed ? &(*value)[std::stoul(name)] : &(*value)[name];
  }
  return *value;
}

OrderedJson Translation::take(const std::string& key) {
  taken_.insert(key);
  return peek(key);
}

std::string Translation::take_text(const std::string& key, const std::string& fallback) {
  const OrderedJson value = peek(key);
  if (value.is_null() || value.is_structured()) return fallback;
  return json_as_text(take(key));
}

void Translation::accept(const std::string& key, const std::vector<OrderedJson>& values) {
  if (std::ranges::count(values, peek(key)) > 0) take(key);
}

bool Translation::is_given(std::string_view ours) const {
  return std::ranges::any_of(flags_.overrides,
                             [&](const Override& change) { return change.key == ours && !change.removes(); });
}

void Translation::carry(const std::string& theirs, const std::string& ours, OrderedJson value) {
  taken_.insert(theirs);
  if (is_given(ours)) return;
  Draft trial = draft;
  trial.set(ours, std::move(value));
  try {
    trial.check();
    draft = trial;
  } catch (const ConfigError& error) {
    const std::string message = error.what();
    give_up(theirs, message.substr(message.find(ours) == std::string::npos ? 0 : message.find(ours)));
  }
}

void Translation::carry(std::initializer_list<Rename> renames) {
  for (const auto& [theirs, ours] : renames) {
    if (const OrderedJson value = take(theirs); !says_nothing(value) && value != false) carry(theirs, ours, value);
  }
}

void Translation::drop(const std::string& key, const std::string& reason) {
  taken_.insert(key);
  draft.not_carried[key] = reason;
}

void Translation::refuse(const std::string& key, const std::string& reason) {
  if (!draft.not_carried.contains(key)) refused_.push_back(key);
  drop(key, reason);
}

void Translation::give_up(const std::string& key, const std::string& reason) {
  is_among(kShapesResult, key) && !is_among(kOnlyWatches, key) ? refuse(key, reason) : drop(key, reason);
}

void Translation::differ(const std::string& sentence) {
  if (std::ranges::count(draft.differences, sentence) == 0) draft.differences.push_back(sentence);
}

std::optional<std::string> Translation::find_local(const std::string& path) const {
  std::error_code unknown;
  for (const fs::path& candidate : {fs::path(path), file_.parent_path() / path}) {
    if (!path.empty() && fs::exists(candidate, unknown)) return fs::absolute(candidate).lexically_normal();
  }
  return std::nullopt;
}

// A single dataset with a sample size is written under `datasets` too, so that the held-out rows are not sampled.
void Translation::set_datasets(const std::vector<Dataset>& datasets) {
  const Dataset& first = datasets.front();
  if (datasets.size() == 1 && first.sample_size.is_null()) {
    if (!first.paths.empty()) draft.keys["dataset"] = first.paths;
    return draft.keys.update(first.layout, /*merge_objects=*/true);
  }
  const OrderedJson trainer = first.layout.value("trainer", OrderedJson::object());
  draft.keys.update({{"trainer", trainer}}, /*merge_objects=*/true);
  for (const auto& [paths, layout, sample_size] : datasets) {
    if (layout.value("trainer", OrderedJson::object()) != trainer)
      refuse("datasets", "they name different columns for the rejected answer or the label. Give those one name.");
    const std::string stem = fs::path(parse_selection(paths.at(0)).path).stem();
    OrderedJson entry = {{"path", paths}, {"name", fmt::format("{}_{}", stem, draft.keys["datasets"].size())}};
    if (!sample_size.is_null()) entry["sample_size"] = sample_size;
    entry.update(layout);
    entry.erase("trainer");
    draft.keys["datasets"].push_back(entry);
  }
}

const ObjectiveTraits& Translation::objective() const {
  const ObjectiveTraits* named = named_objective(draft.keys.value("trainer", OrderedJson()));
  return named != nullptr ? *named : traits_of(TrainerType::Finetune);
}

void Translation::set_model_and_data(const std::string& base_key, const std::string& revision_key,
                                     std::vector<Dataset> training, const std::vector<Dataset>& held_out) {
  std::string base = take_text(base_key);
  if (const std::string revision = take_text(revision_key); !revision.empty() && !find_local(base))
    base += "@" + revision;
  if (!base.empty()) draft.keys["base_model"] = find_local(base).value_or(base);
  if (training.empty()) training.push_back({{}, chat_keys("messages")});
  if (is_given("dataset") || is_given("training_set")) training = {{{}, training[0].layout}};
  set_datasets(training);
  for (const Dataset& own : held_out) {
    for (const std::string& path : own.paths) draft.keys["validation_set"].push_back(path);
    if (own.layout != training[0].layout || !own.sample_size.is_null())
      refuse("the evaluation datasets",
             "they are read whole here, in the first training dataset's layout, and they ask for another. Pass "
             "--validation_set with rows in that layout.");
  }
  if (is_given("validation_set")) std::erase(refused_, "the evaluation datasets");
  // Both tools' defaults, where ours differ.
  draft.keys.update({{"adapter", {{"type", "lora"}, {"dropout", 0}}},
                     {"trainer", {{"early_stop", -1}, {"gradient_clipping", {{"clipglobalnorm", 1.0}}}}}},
                    /*merge_objects=*/true);
  draft.apply(flags_);
  if (!draft.keys.contains("base_model"))
    throw ConfigError("{}: the config names no model. Pass --base_model.", file_.string());
  draft.check();
}

void Translation::hold_out(const std::string& key) {
  const OrderedJson size = take(key);
  const bool is_share = size.is_null() || (size.is_number() && size >= 0 && size < 1);
  if (!is_share && !is_given("preprocessing.split.probabilities"))
    refuse(key, "only a share of the rows can be held out. Give one, such as 0.05.");
  const double share = !is_share ? 0.05 : size.is_null() ? 0 : size.get<double>();
  if ((share > 0 || draft.keys.contains("validation_set")) && !take_flag("load_best_model_at_end"))
    differ("The adapter with the best validation loss is kept, and not the last.");
  if (draft.keys.contains("validation_set")) return;
  draft.set("preprocessing.split.type", "random");
  carry(key, "preprocessing.split.probabilities", {std::round((1 - share) * 1e9) / 1e9, share, 0});
}

// Lists the keys that have not been handled. A section is listed whole, unless one of its keys has been handled.
void Translation::list_rest(const OrderedJson& value, const std::string& key, std::vector<std::string>& rest) const {
  if (taken_.contains(key) || says_nothing(value)) return;
  const auto inside = taken_.lower_bound(key + ".");
  const bool opens =
      key.empty() || key == "special_tokens" || (inside != taken_.end() && inside->starts_with(key + "."));
  if (!opens || !value.is_structured()) return rest.push_back(key);
  for (const auto& [name, part] : value.items()) list_rest(part, join_key(key, name), rest);
}

Draft Translation::finish(const char* tool) && {
  std::vector<std::string> rest;
  list_rest(theirs_, "", rest);
  std::vector<std::string> needless;
  for (const std::string& key : rest) {
    // Only ignore_pad_token_for_loss is on by default, so every other key that is false is unused.
    const bool off =
        (peek(key) == false && key != "ignore_pad_token_for_loss") || (key == "report_to" && peek(key) == "none");
    const auto applies = [&](const Advice& advice) { return is_among(advice.keys, key); };
    if (off || is_among(kNeedless, key)) {
      needless.push_back(key);
    } else {
      give_up(key, std::ranges::find_if(kAdvice, applies)->text);
    }
  }
  if (!refused_.empty() && !flags_.allow_unknown_keys) {
    std::string lines;
    for (const std::string& key : refused_)
      lines += fmt::format("  {}: {}\n", key, json_as_text(draft.not_carried[key]));
    throw ConfigError(
        "{}: these cannot be carried over, and without them the data or the loss would differ:\n{}Change or remove "
        "them. To go on without them, pass --allow_unknown_keys.",
        file_.string(), printable(lines));
  }
  std::vector<std::string>& header = draft.header;
  header = {fmt::format("From {}, a config for {}.", file_.string(), tool)};
  if (!needless.empty())
    header.push_back(
        fmt::format("Not needed, since these are off, automatic or do not shape the result: {}.", join(needless)));
  if (!draft.not_carried.empty()) header.emplace_back("Not carried over:");
  for (const auto& [key, reason] : draft.not_carried.items())
    header.push_back(fmt::format("- {}: {}", key, json_as_text(reason)));
  if (!draft.differences.empty()) header.emplace_back("Other differences:");
  for (const std::string& difference : draft.differences) header.push_back("- " + difference);
  return std::move(draft);
}

Draft translate_config(const std::string& file, const ConfigSource& flags) {
  Findings findings(file);
  const Node root = parse_config_text(read_config_file(file), findings);
  findings.throw_if_errors();
  const std::optional<OtherTool> tool = recognise_tool(root);
  if (!tool)
    throw ConfigError(
        "{}: this is no config for Axolotl or LLaMA-Factory. One for Ludwig works as it is, with --config.", file);
  Translation translation(kinds::to_json(root), file, flags);
  (*tool == OtherTool::Axolotl ? translate_axolotl : translate_llama_factory)(translation);
  translation.draft.apply(flags);
  return std::move(translation).finish(name_of(*tool));
}

}  // namespace finetune
