#include <map>

#include "config/rules.h"
#include "config/settings.h"
#include "config/yaml.h"

namespace finetune {
namespace {

constexpr const char* kAny = "*";
constexpr const char* kOnlyNull = "";

// Keys of one section that share their harmless values and their reason. To implement a key, declare it as a setting
// and remove it here. The first match wins, so a key comes before any wildcard that covers it.
struct KeyGroup {
  const char* section;  // "FEATURE" stands for the input feature and the output feature
  const char* names;    // separated by spaces
  const char* harmless;
  const char* reason = "";
};

constexpr const char* kPlainSampling =
    "answers are greedy, or sampled by temperature, top_k, top_p and repetition_penalty";

constexpr auto kKeyGroups = std::to_array<KeyGroup>({
    {"", "ludwig_version", kAny},
    {"", "hyperopt", kAny, "only `finetune sweep` reads it"},
    {"defaults", "*", kAny, "there is no such feature"},
    {"", "trust_remote_code", kAny, "no code from a model's folder is ever run"},
    {"", "is_multimodal", kAny, "a model that has a vision tower sees the rows' pictures anyway"},
    {"", "adapters", kOnlyNull, "one adapter is trained, which `adapter` describes"},
    {"", "preset", kOnlyNull, "presets for whole configs are not supported"},

    {"input_features.0", "tied", kOnlyNull, "there is no other input to tie to"},
    {"input_features.0.encoder", "type", "passthrough", "the base model reads the text itself"},
    {"input_features.0.encoder", "*", kAny},
    {"output_features.0.decoder", "type", "text_extractor|category_extractor|classifier",
     "the answer is generated text, or the likeliest label"},
    {"output_features.0.loss", "type", "next_token_softmax_cross_entropy|softmax_cross_entropy",
     "the loss is next-token cross-entropy"},
    {"output_features.0.loss", "weight", "1", "the loss cannot be scaled"},
    {"output_features.0.loss", "class_weights", kOnlyNull, "tokens cannot be weighted"},
    {"output_features.0.loss", "robust_lambda confidence_penalty class_similarities*", "0",
     "the loss is plain cross-entropy"},
    {"output_features.0.preprocessing", "vocab fallback_label", kAny, "the labels are taken from the training rows"},
    {"output_features.0", "calibration", "false", "probabilities are not calibrated"},
    {"output_features.0",
     "decoder.* loss.unique top_k class_similarities default_validation_metric dependencies "
     "input_size num_classes reduce_*",
     kAny},
    {"FEATURE", "active", "true", "the one input and the one output are always used"},
    {"FEATURE", "proc_column", kAny},
    {"FEATURE.preprocessing",
     "tokenizer pretrained_model_name_or_path padding padding_symbol unknown_symbol vocab_file "
     "most_common ngram_size",
     kAny, "the base model's own tokenizer is used, without padding"},
    {"FEATURE.preprocessing", "computed_fill_value cache_encoder_embeddings compute_idf prompt.retrieval", kAny},
    {"FEATURE.preprocessing", "prompt.template", kOnlyNull, "the template belongs in the top-level prompt.template"},
    {"FEATURE.preprocessing", "prompt.task", kOnlyNull, "the task belongs in the top-level prompt.task"},

    {"prompt.retrieval", "type model_name", kOnlyNull, "few-shot retrieval is not supported"},
    {"prompt.retrieval", "k", "0", "few-shot retrieval is not supported"},
    {"prompt.retrieval", "index_name", kAny},
    {"preprocessing", "oversample_minority undersample_majority", kOnlyNull, "classes are not balanced"},

    {"adapter", "bias_type", "none", "biases stay frozen"},
    {"adapter", "layer_replication", kOnlyNull, "layers cannot be repeated"},
    {"adapter", "eva_config postprocessor.progressbar", kAny},

    {"quantization", "llm_int8_threshold", kAny, "activations are never quantised to 8 bits"},
    {"quantization", "llm_int8_has_fp16_weight", kAny},
    {"quantization", "backend", "bitsandbytes", "only bitsandbytes' formats are supported"},
    {"quantization", "mode", kOnlyNull, "torchao's formats are not supported"},
    {"quantization", "qat", "false", "quantisation-aware training is not supported"},

    {"backend", "trainer processor loader preprocessor_kwargs", kAny,
     "ranks come from --nproc and --nnodes, or from torchrun or Slurm"},
    {"backend", "credentials", kAny, "data is read from local files and the hub"},
    {"backend", "cache_*", kAny, "FINETUNE_CACHE names the cache's folder"},
    {"backend", "zero_optimization", kAny, "backend.type: fsdp shards the model"},
    {"", "backend.fp16 backend.bf16 trainer.use_mixed_precision", kAny, "trainer.precision sets the precision"},
    {"backend", "compression_training", kOnlyNull, "DeepSpeed's compression is not supported"},

    {"trainer", "max_batch_size", kAny, "memory is planned in tokens, not in batches"},
    {"trainer", "regularization_lambda", "0", "the only penalty on weights is trainer.optimizer.weight_decay"},
    {"trainer", "compile", kAny, "the kernels are already compiled"},
    {"trainer", "enable_profiling profiler", kAny, "there is no built-in profiler"},
    {"trainer", "increase_batch_size_on_plateau", "0", "the number of rows in a step never changes"},
    {"trainer", "layers_to_freeze_regex", kOnlyNull, "the base is frozen, and adapter.target_modules says what trains"},
    {"trainer", "bucketing_field", kOnlyNull, "rows are not padded, so they are not grouped by length"},
    {"trainer", "packing*", kAny, "rows are always packed"},
    {"trainer", "modality_dropout", "0", "there is one input, which is never dropped"},
    {"trainer", "contrastive_pretrain_epochs", "0", "contrastive pretraining is not supported"},
    {"trainer", "model_soup", "false", "checkpoints are not averaged"},
    {"trainer", "beta", kAny, "this trainer.type has no beta"},
    {"trainer",
     "validation_field regularization_type increase_batch_size_* base_learning_rate loss_balancing* "
     "contrastive_pretrain_* model_soup_*",
     kAny},
    {"trainer.optimizer", "amsgrad", "false", "AMSGrad is not supported"},
    {"trainer.optimizer", "block_wise", kAny, "the optimizer's moments are plain float32"},
    {"trainer.optimizer", "percentile_clipping", "100", "only trainer.gradient_clipping clips"},
    {"trainer.learning_rate_scheduler", "reduce_eval_metric", "loss|perplexity", "a plateau is judged by the loss"},
    {"trainer.learning_rate_scheduler", "wsd_decay_fraction", kAny, "the decay takes the rest of the run"},

    {"generation", "num_beams num_beam_groups typical_p encoder_repetition_penalty guidance_scale", "1",
     kPlainSampling},
    {"generation", "min_length min_new_tokens epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha", "0",
     kPlainSampling},
    {"generation",
     "max_time bad_words_ids force_words_ids forced_bos_token_id forced_eos_token_id forced_decoder_ids "
     "exponential_decay_length_penalty suppress_tokens begin_suppress_tokens sequence_bias",
     kOnlyNull, kPlainSampling},
    {"generation", "eos_token_id", kOnlyNull, "answers end at the model's own end tokens"},
    {"generation", "max_length", "32", "generation.max_new_tokens sets the length"},
    {"generation",
     "length_penalty diversity_penalty early_stopping renormalize_logits remove_invalid_values use_cache "
     "prompt_lookup_num_tokens pad_token_id bos_token_id",
     kAny},
});

constexpr std::string_view kDataset = "datasets.0.";  // stands for any entry of `datasets`

bool is_harmless(const Node& node, const UnsupportedKey& row) {
  if (row.harmless == "*" || kinds::is_word(node, "null")) return true;
  if (!node.is_scalar()) return node.children.empty();
  const auto number = kinds::number(kinds::from(0)).read;
  const auto boolean = kinds::boolean().read;
  return std::ranges::any_of(split(row.harmless, '|'), [&](const std::string& word) {
    const Node other = Node::scalar(word);
    return kinds::is_word(node, word) || (number(node) && number(node) == number(other)) ||
           (boolean(node) && boolean(node) == boolean(other));
  });
}

class KeyChecker {
 public:
  KeyChecker(bool allow_unknown, Findings& findings) : allow_unknown_(allow_unknown), findings_(findings) {
    Config whole = config_with_all_sections();
    for (const Setting& setting : settings_of(whole)) {
      settings_.insert(setting.key);
      learn(setting.key);
    }
    for (const UnsupportedKey& row : unsupported_) learn(row.key);
    sections_.insert("defaults.text");
  }

  void check_section(const Node& section, const std::string& key) {
    if (section.is_null()) return;
    if (key.ends_with("put_features")) {
      check_features(section, key);
    } else if (key == "datasets" || key == "trainer.rewards") {
      check_list(section, key);
    } else if (section.is_map()) {
      for (const Node& child : section.children) check_entry(child, key);
    } else {
      findings_.error(section.origin, fmt::format("must be a section with keys such as `{}`, not {}.",
                                                  names_in(key).at(0), section.brief()));
    }
  }

  // One line for each reason, however many keys share it.
  void note_unused() {
    for (const auto& [reason, origins] : unused_) {
      Origin origin = origins[0];
      for (size_t i = 1; i < origins.size(); ++i) origin.key += ", " + origins[i].key;
      findings_.note(origin, fmt::format("no effect here{}{}.", reason.empty() ? "" : "; ", reason));
    }
  }

 private:
  void learn(std::string_view key) {
    for (; !key.empty(); key = parent_key(key)) {
      if (!key.ends_with('*') && std::ranges::count(known_, key) == 0) known_.emplace_back(key);
      sections_.emplace(parent_key(key));
    }
  }

  std::vector<std::string> names_in(const std::string& section) const {
    std::vector<std::string> names;
    for (const std::string& key : known_)
      if (parent_key(key) == section) names.emplace_back(last_name(key));
    if (section == "defaults") names.emplace_back("text");
    if (section == "defaults.text") names = {"preprocessing", "encoder", "decoder", "loss"};
    return names;
  }

  void check_features(const Node& list, const std::string& key) {
    if (!list.is_list())
      return findings_.error(list.origin, "must be a list of one feature. Start its first line with `- `.");
    if (list.children.size() > 1) {
      findings_.error(list.origin, fmt::format("has {} features, but a language model takes one text and gives one. "
                                               "Keep one; prompt.template can join several columns.",
                                               list.children.size()));
    }
    if (!list.children.empty()) check_section(list.children[0], key + ".0");
  }

  void check_list(const Node& list, const std::string& key) {
    if (!list.is_list())
      return findings_.error(list.origin, "must be a list. Start each entry's first line with `- `.");
    for (const Node& entry : list.children) {
      if (entry.is_null()) findings_.error(entry.origin, "is empty. Fill it in, or remove it.");
      check_section(entry, key + ".0");
    }
  }

  void check_entry(const Node& node, const std::string& section) {
    const std::string key = join_key(section, node.name);
    if (node.name.empty() || node.name.find('.') != std::string::npos) {
      report_unknown(node, " In a file, write each part of a dotted key as a section of its own.");
    } else if (node.name.find(kNoBreakSpace) != std::string::npos) {
      findings_.error(node.origin, "holds a no-break space (U+00A0). Replace it with a plain space.");
    } else if (sections_.contains(key)) {
      check_section(node, key);
    } else if (!settings_.contains(key)) {
      check_other(node, section);
    }
  }

  void check_other(const Node& node, const std::string& section) {
    std::string key = join_key(section, node.name);
    if (key.starts_with(kDataset)) key.erase(0, kDataset.size());
    const auto row = std::ranges::find_if(unsupported_, [&](const UnsupportedKey& other) {
      const bool wildcard = other.key.ends_with('*') && parent_key(other.key) == parent_key(key);
      return wildcard ? key.starts_with(other.key.substr(0, other.key.size() - 1)) : key == other.key;
    });
    if (row == unsupported_.end()) {
      report_unknown(node, suggestion(node.name, section));
    } else if (is_harmless(node, *row)) {
      unused_[row->harmless == "*" ? row->reason : ""].push_back(node.origin);
    } else {
      const std::string usual = split(row->harmless, '|')[0];
      findings_.error(node.origin, fmt::format("{} cannot be obeyed: {}. Remove the key{}.", node.brief(), row->reason,
                                               usual.empty() ? "" : ", or set it to " + usual));
    }
  }

  // Suggests a longer or a similar name in this section, or else the same name in another section.
  std::string suggestion(const std::string& name, const std::string& section) const {
    const std::vector<std::string> siblings = names_in(section);
    std::vector<std::string> meant;
    std::ranges::copy_if(siblings, std::back_inserter(meant), [&](const std::string& other) {
      return other.ends_with("_" + name) && name.find('_') != std::string::npos;  // dpo_loss_type for loss_type
    });
    if (const auto near = nearest(name, siblings); near && meant.empty()) meant = {*near};
    if (meant.empty()) {
      std::ranges::copy_if(known_, std::back_inserter(meant), [&](const std::string& key) {
        return key == name || (key.ends_with("." + name) && !key.starts_with(kDataset));
      });
    }
    for (const std::string& other : siblings) {
      if (meant.empty() && name.ends_with("_" + other)) meant = {other};  // alpha for lora_alpha
    }
    return meant.empty() ? " docs/configuration.md lists the keys." : " Did you mean `" + join(meant, "` or `") + "`?";
  }

  void report_unknown(const Node& node, const std::string& hint) {
    if (allow_unknown_) return findings_.warning(node.origin, "unknown key, ignored." + hint);
    findings_.error(node.origin, "unknown key." + hint + " To ignore the key, pass --allow_unknown_keys.");
  }

  bool allow_unknown_;
  Findings& findings_;
  std::vector<UnsupportedKey> unsupported_ = unsupported_keys();
  std::set<std::string> settings_;
  std::set<std::string> sections_;
  std::vector<std::string> known_;  // settings and their sections first
  std::map<std::string, std::vector<Origin>> unused_;
};

}  // namespace

std::vector<UnsupportedKey> unsupported_keys() {
  std::vector<UnsupportedKey> keys;
  for (const KeyGroup& group : kKeyGroups) {
    for (const char* feature : {"input_features.0", "output_features.0"}) {
      std::string section = group.section;
      replace_all(section, "FEATURE", feature);
      for (const std::string& name : split(group.names, ' '))
        keys.push_back({join_key(section, name), group.harmless, group.reason});
      if (section == group.section) break;
    }
  }
  return keys;
}

void check_keys(const Node& root, bool allow_unknown, Findings& findings) {
  KeyChecker checker(allow_unknown, findings);
  checker.check_section(root, "");
  checker.note_unused();
}

}  // namespace finetune
