#include "starter/translation.h"

#include <algorithm>

#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "config/config_file.h"
#include "config/kinds.h"
#include "config/other_tools.h"

namespace finetune {
namespace {

// Of either tool: speed-ups and housekeeping that need no key here.
constexpr const char* kNeedless =
    "^(?:.*flash_att.*|(?:sdp|xformers|eager)_attention|attn_implementation|(?:gradient|activation)_checkpointing.*|"
    ".*liger.*|.*unsloth.*|cut_cross_entropy|lora_.*_kernel|torch_compile.*|tf32|bf16|fp16|bfloat16|float16|"
    "eval_sample_packing|pad_to_sequence_len|group_by_length|dataset_prepared_path|dataset_(?:processes|num_proc)|"
    ".*num_workers|dataloader_.*|overwrite_.*|ddp_.*|local_rank|logging_steps|plot_loss|do_train|do_eval|debug|strict|"
    "trust_remote_code|(?:model|tokenizer)_type|is_.*_derived_model|base_model_config|save_.*|saves_per_epoch|"
    "eval_(?:strategy|table_size|max_new_tokens|batch_size)|evaluation_strategy|per_device_eval_batch_size|"
    "special_tokens\\.pad_token|.*\\.ds_type)$";

struct Advice {
  const char* keys;  // a regular expression
  const char* text;
};

constexpr std::array kAdvice = {
    Advice{"^output_dir$", "pass --run_directory to `train`."},
    Advice{"resume", "pass --resume to `train`. It reads only its own checkpoints."},
    Advice{"^(?:wandb_|use_wandb|report_to|run_name)",
           "every run writes TensorBoard's files, which Weights & Biases can sync; or pass --mlflow."},
    Advice{"mlflow", "pass --mlflow to `train`."},
    Advice{"^(?:hub_|push_)", "upload the adapter with `hf upload`."},
    Advice{"^(?:deepspeed|fsdp)", "every local GPU is used anyway. To shard the base, set backend.type to fsdp."},
    Advice{"^eval_steps$", "set trainer.steps_per_checkpoint, which counts batches."},
    Advice{"special_tokens", "the tokenizer's own are used. For more, set model_parameters.new_tokens."},
    Advice{"", "there is no such setting."}};

bool says_nothing(const OrderedJson& value) {
  if (value.is_string()) return value.get<std::string>().empty() || value == "none";
  return value.empty() || value == false;  // null is empty too
}

std::string text_of(const OrderedJson& value) {
  return value.is_string() ? value.get<std::string>() : dump_json(value);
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
  return text_of(take(key));
}

void Translation::carry(const std::string& theirs, const std::string& ours, OrderedJson value) {
  taken_.insert(theirs);
  Draft trial = draft;
  trial.set(ours, std::move(value));
  try {
    trial.check();
    draft = trial;
  } catch (const ConfigError& error) {
    const std::string message = error.what();
    drop(theirs, message.substr(message.find(ours) == std::string::npos ? 0 : message.find(ours)));
  }
}

void Translation::carry(std::initializer_list<Rename> renames) {
  for (const auto& [theirs, ours] : renames) {
    if (const OrderedJson value = take(theirs); !says_nothing(value)) carry(theirs, ours, value);
  }
}

void Translation::drop(const std::string& key, const std::string& reason) {
  taken_.insert(key);
  draft.not_carried[key] = reason;
}

std::optional<std::string> Translation::find_local(const std::string& path) const {
  std::error_code unknown;
  for (const fs::path& candidate : {fs::path(path), file_.parent_path() / path}) {
    if (!path.empty() && fs::exists(candidate, unknown)) return absolute_data_path(candidate);
  }
  return std::nullopt;
}

void Translation::set_model_and_data(const std::string& base, const std::vector<Dataset>& datasets,
                                     const ConfigSource& flags) {
  if (!base.empty()) draft.keys["base_model"] = find_local(base).value_or(base);
  if (datasets.size() > 1) {
    for (const auto& [path, layout] : datasets) {
      OrderedJson entry = {
          {"path", path},
          {"name", fmt::format("{}_{}", fs::path(path).stem().string(), draft.keys["datasets"].size())}};
      entry.update(layout);
      entry.erase("trainer");
      draft.keys["datasets"].push_back(entry);
    }
  } else if (!datasets.empty() && !datasets[0].path.empty()) {
    draft.keys["dataset"] = datasets[0].path;
  }
  OrderedJson layout =
      datasets.empty() ? OrderedJson{{"prompt", {{"chat", {{"column", "messages"}}}}}} : datasets[0].layout;
  if (datasets.size() > 1) layout = {{"trainer", layout.value("trainer", OrderedJson::object())}};
  draft.keys.update(layout, /*merge_objects=*/true);
  // Where their defaults and ours differ.
  draft.keys.update({{"adapter", {{"type", "lora"}, {"dropout", 0}}},
                     {"trainer", {{"early_stop", -1}, {"gradient_clipping", {{"clipglobalnorm", 1.0}}}}}},
                    /*merge_objects=*/true);
  draft.apply(flags);
  if (!draft.keys.contains("base_model"))
    throw ConfigError("{}: it names no model. Pass --base_model.", file_.string());
  draft.check();
}

void Translation::hold_out(const std::string& key) {
  const OrderedJson size = take(key);
  double share = size.is_number() ? size.get<double>() : 0;
  if (share >= 1 || (!size.is_number() && !size.is_null())) {
    drop(key, "only a share of the rows can be held out, so 5% are.");
    share = 0.05;
  }
  if (!draft.keys.contains("validation_set"))
    carry(key, "preprocessing.split.probabilities", {std::round((1 - share) * 1e9) / 1e9, share, 0});
}

void Translation::carry_optimizer(const std::string& optimizer_key, const std::string& scheduler_key,
                                  const std::string& usual_scheduler) {
  carry({{"learning_rate", "trainer.learning_rate"},
         {"gradient_accumulation_steps", "trainer.gradient_accumulation_steps"},
         {"max_grad_norm", "trainer.gradient_clipping.clipglobalnorm"},
         {"warmup_ratio", "trainer.learning_rate_scheduler.warmup_fraction"},
         {"neftune_noise_alpha", "model_parameters.neftune_noise_alpha"},
         {"loraplus_lr_ratio", "adapter.loraplus_lr_ratio"},
         {"seed", "random_seed"}});
  const OrderedJson updates = take("max_steps");
  const bool counted = updates.is_number() && updates > 0;
  if (counted) carry("max_steps", "trainer.max_updates", updates);
  if (const OrderedJson warmup = take("warmup_steps"); warmup.is_number() && warmup > 0) {
    carry("warmup_steps", "trainer.learning_rate_scheduler.warmup_fraction",
          counted ? warmup.get<double>() / updates.get<double>() : 0.03);
    if (!counted) drop("warmup_steps", "the warm-up is a share of the run here, so it is 3%.");
  }

  const std::string optimizer = take_text(optimizer_key, "adamw");
  const std::array families = {"adamw", "adam", "sgd", "lion"};
  const auto* family =
      std::ranges::find_if(families, [&](const char* name) { return optimizer.find(name) != std::string::npos; });
  const bool plain = family != families.end() &&
                     !Regex::for_searching("galore|apollo|adopt|schedule_free|radam").is_found_in(optimizer);
  draft.set("trainer.optimizer.type", plain ? *family : "adamw");
  if (!plain) drop(optimizer_key, "it is not supported, so adamw is used.");
  carry({{"weight_decay", "trainer.optimizer.weight_decay"}, {"adam_epsilon", "trainer.optimizer.eps"}});
  const OrderedJson first = take("adam_beta1");
  const OrderedJson second = take("adam_beta2");
  if (!first.is_null() || !second.is_null())
    carry("adam_beta1", "trainer.optimizer.betas",
          {first.is_null() ? OrderedJson(0.9) : first, second.is_null() ? OrderedJson(0.999) : second});

  const std::string scheduler = take_text(scheduler_key, usual_scheduler);
  if (!scheduler.starts_with("constant")) {
    const std::string decay = scheduler == "cosine"                ? "cosine_once"
                              : scheduler == "warmup_stable_decay" ? "wsd"
                                                                   : scheduler;
    carry(scheduler_key, "trainer.learning_rate_scheduler.decay", decay);
  }
}

// A section of which a part is dealt with gives its other parts; any other gives itself.
void Translation::list_rest(const OrderedJson& value, const std::string& key, std::vector<std::string>& rest) const {
  if (taken_.contains(key) || says_nothing(value)) return;
  const auto inside = taken_.lower_bound(key + ".");
  if (key.empty() || key == "special_tokens" || (inside != taken_.end() && inside->starts_with(key + "."))) {
    if (!value.is_structured()) return rest.push_back(key);
    for (const auto& [name, part] : value.items()) list_rest(part, join_key(key, name), rest);
  } else {
    rest.push_back(key);
  }
}

Draft Translation::finish(const char* tool) && {
  std::vector<std::string> rest;
  list_rest(theirs_, "", rest);
  std::vector<std::string> needless;
  for (const std::string& key : rest) {
    if (Regex::for_searching(kNeedless).is_found_in(key)) {
      needless.push_back(key);
    } else {
      drop(key, std::ranges::find_if(kAdvice, [&](const Advice& advice) {
                  return Regex::for_searching(advice.keys).is_found_in(key);
                })->text);
    }
  }
  std::vector<std::string>& header = draft.header;
  header.insert(header.begin(), fmt::format("From {}, a config for {}.", file_.string(), tool));
  if (!needless.empty())
    remark(fmt::format("Not needed, since these are automatic or do not shape the result: {}.", join(needless)));
  if (!draft.not_carried.empty()) remark("Not carried over:");
  for (const auto& [key, reason] : draft.not_carried.items()) remark(fmt::format("- {}: {}", key, text_of(reason)));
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
  Translation translation(kinds::to_json(root), file);
  (*tool == OtherTool::Axolotl ? translate_axolotl : translate_llama_factory)(translation, flags);
  translation.draft.apply(flags);
  return std::move(translation).finish(name_of(*tool));
}

}  // namespace finetune
