#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/traits.h"

// A checked config, as plain values. settings.cpp and trainer_settings.cpp give each field its key, default, range and
// help.
namespace finetune {

// No value stands for `auto`.
using AutoCount = std::optional<int64_t>;
// Files, folders, globs or hf:// addresses, whose rows are concatenated.
using Paths = std::vector<std::string>;

// The declaration of a setting lists its enum's names in the order of the values here.
enum class Precision { Auto, Float32, Float16, BFloat16, Fp8 };
enum class Recompute { Auto, None, Partial, Full, Offload };
enum class QuantType { Nf4, Fp4 };
enum class LoraInit { Default, Gaussian, Pissa, LoftQ };
enum class OptimizerType { Adam, AdamW, Sgd, Lion };
enum class Decay {
  None,
  Linear,
  Cosine,
  CosineOnce,
  Exponential,
  OneCycle,
  InverseSqrt,
  InverseSqrtFromPeak,
  Polynomial,
  WarmupStableDecay
};
enum class WarmupRounding { Auto, Up, Down };
enum class SimilarLabels { Refuse, Merge, Distinct };
enum class RateScaling { Constant, Sqrt, Linear };
enum class SplitType { Auto, Random, Fixed, Stratify, Hash, Datetime };
enum class RewardType { ExactMatch, Number, Regex, Json, Length, Model };
enum class MissingValues { FillWithConst, FillWithMode, BackFill, ForwardFill, DropRow };

struct FeatureConfig {
  std::string name;
  std::string column;
  std::optional<int64_t> max_sequence_length;
  bool lowercase;
  MissingValues missing_value_strategy;
  std::string fill_value;
  bool category = false;
};

constexpr const char* kChatMl = "chatml";

struct ChatConfig {
  std::string column;
  std::optional<std::string> completion_column;
  std::optional<std::string> template_file;  // replaces the model's own chat template
  std::optional<std::string> template_text;  // used if there is no template_file
  std::optional<std::string> template_from;  // `chatml` or a model; used if there is neither of the above
  std::string template_kwargs;               // a JSON object, or empty
  bool keep_reasoning = true;
  // Templates over a row's columns, which build one exchange in place of `column`.
  std::optional<std::string> system;
  std::optional<std::string> user;
  std::optional<std::string> assistant;
};

struct PromptConfig {
  std::optional<std::string> text;  // prompt.template
  std::optional<std::string> task;
  std::optional<std::string> no_input_template;  // replaces `text` or chat.user in rows with empty columns
  std::optional<ChatConfig> chat;
  std::optional<std::string> document_column;             // prompt.text.column
  std::optional<std::vector<std::string>> image_columns;  // unset: the usual columns beside a conversation

  bool names_images() const { return image_columns && !image_columns->empty(); }
  bool needs_features() const { return !chat && !document_column; }
  // Whether a prompt template builds the prompt or the user's turn. The input column alone counts as a template.
  bool is_templated() const { return needs_features() || (chat && chat->user); }
  bool empty() const { return !text && !task && needs_features(); }
};

// One of `datasets`.
struct DatasetConfig {
  Paths path;
  std::string name;
  double weight;
  std::optional<int64_t> sample_size;
  std::optional<FeatureConfig> input_feature;
  std::optional<FeatureConfig> output_feature;
  PromptConfig prompt;
};

struct SplitConfig {
  SplitType type;
  std::array<double, 3> probabilities;  // training, validation, test
  std::string column;
  std::optional<int64_t> seed;  // in place of random_seed
  bool whole_documents;

  // Whether the split is purely random, unless the dataset brings its own splits.
  bool may_be_random() const { return type == SplitType::Auto || type == SplitType::Random; }
};

struct PreprocessingConfig {
  std::optional<int64_t> global_max_sequence_length;
  double sample_ratio;
  std::optional<int64_t> sample_size;
  SplitConfig split;
  std::optional<std::string> encoding;  // of the data files, by iconv's name
  bool ignore_unread_columns;
  SimilarLabels similar_labels;
  bool allow_turns_as_text;
  bool drop_long_rows;
  std::string image_processor_kwargs;  // a JSON object, or empty
  int64_t image_cache_size;            // bytes
};

// Regular expressions for the ends of module paths, with their values. The first match wins.
using ModulePatterns = std::vector<std::pair<std::string, double>>;

struct AdapterConfig {
  int64_t r;
  double alpha;
  double dropout;
  bool use_rslora;
  std::vector<std::string> target_modules;  // suffixes of module paths, or {"all-linear"}; empty: the family's default
  std::vector<std::string> target_parameters;  // suffixes of parameter paths
  bool use_dora;
  ModulePatterns rank_pattern;
  ModulePatterns alpha_pattern;
  std::vector<std::string> modules_to_save;  // embed_tokens, lm_head
  std::vector<int64_t> trainable_token_indices;
  LoraInit init;
  int64_t loftq_bits;
  int64_t loftq_iter;
  std::optional<double> loraplus_lr_ratio;
  std::optional<std::string> pretrained_adapter_weights;
  bool merge_into_base;
};

struct ModelParameters {
  std::string rope_type;  // empty: as config.json says
  double rope_factor;
  double neftune_noise_alpha;
  std::vector<std::string> new_tokens;
};

struct QuantizationConfig {
  int64_t bits;
  QuantType quant_type;
  bool double_quant;
  Precision compute_dtype;  // Auto when not given
};

struct BackendConfig {
  BackendType type;
  int64_t replicas = 1;
  std::vector<std::array<int64_t, 2>> device_map;  // first and last layer of each stage; empty: balanced
  std::vector<std::optional<int64_t>> max_memory;  // bytes, by stage; may be shorter than the number of stages

  // `ranks` is a multiple of `replicas`. The backend lays each replica's ranks along its own axis.
  Mesh mesh(int ranks) const {
    Mesh mesh{.replicas = static_cast<int>(replicas)};
    mesh.*traits_of(type).axis *= ranks / mesh.replicas;
    return mesh;
  }
  // Whether a second rank would hold a part of the base, and not a copy.
  bool divides_model() const { return traits_of(type).axis != &Mesh::replicas; }
  bool pipelined() const { return traits_of(type).axis == &Mesh::stages; }
};

struct OptimizerConfig {
  OptimizerType type;
  std::array<double, 2> betas;
  double eps;
  double weight_decay;
  double momentum;
  double dampening;
  bool nesterov;
};

struct ClippingConfig {
  std::optional<double> clipglobalnorm;
  std::optional<double> clipnorm;
  std::optional<double> clipvalue;
};

struct SchedulerConfig {
  double warmup_fraction;
  double warmup_evaluations;
  int64_t warmup_updates;
  std::optional<int64_t> max_warmup_updates;
  WarmupRounding warmup_rounding;
  Decay decay;
  double decay_rate;
  int64_t decay_steps;
  bool staircase;
  std::optional<int64_t> t_0;
  int64_t t_mult;
  double eta_min;
  std::optional<double> max_lr;
  double pct_start;
  double div_factor;
  double final_div_factor;
  int64_t inverse_sqrt_warmup_steps;
  double polynomial_power;
  double polynomial_end_lr;
  double wsd_warmup_fraction;
  double wsd_stable_fraction;
  int64_t reduce_on_plateau;
  int64_t reduce_on_plateau_patience;
  double reduce_on_plateau_rate;
  std::string reduce_eval_split;
};

struct PreferenceConfig {
  std::string rejected_column;  // empty: only the chosen answer is read, to be scored
  double dpo_beta;
  double dpo_label_smoothing;
  bool ipo;
  double simpo_beta;
  double simpo_gamma;
  double orpo_beta;
  double kto_beta;
  double desirable_weight;
  double undesirable_weight;
  std::string label_column;
  std::optional<std::string> margin_column;
  double sft_weight;
  bool sft_by_answer;      // the supervised term is a mean over answers, not over their tokens
  bool base_is_reference;  // the reference model leaves out any pretrained adapter
};

struct RewardConfig {
  RewardType type;
  double weight;
  std::optional<std::string> pattern;
  std::vector<std::string> keys;
  std::optional<int64_t> target;
  std::optional<std::string> path;
};

struct PolicyConfig {
  double beta;
  double epsilon;
  int64_t iterations;
};

// Set by flags and never by a setting, so that no config or run directory can start a program.
struct RewardCommandConfig {
  std::optional<std::string> command;
  double timeout = 300;  // seconds
};

struct ReinforcementConfig {
  std::vector<RewardConfig> rewards;
  RewardCommandConfig command;
  int64_t generations;
  PolicyConfig grpo;
  PolicyConfig ppo;
  double gamma;
  double lambda;
  double value_weight;
};

struct TrainerConfig {
  TrainerType type;
  PreferenceConfig preference;
  ReinforcementConfig reinforcement;
  std::string validation_metric;
  std::vector<std::string> generate_on;  // splits
  double learning_rate;
  RateScaling learning_rate_scaling;
  int64_t epochs;
  std::optional<int64_t> train_steps;
  std::optional<int64_t> max_updates;
  AutoCount batch_size;
  AutoCount gradient_accumulation_steps;
  AutoCount effective_batch_size;
  AutoCount eval_batch_size;
  int64_t steps_per_checkpoint;
  int64_t checkpoints_per_epoch;
  int64_t early_stop;
  std::optional<int64_t> eval_steps;
  bool evaluate_training_set;
  bool skip_all_evaluation;
  int64_t sample_answers;
  bool should_shuffle;
  bool group_by_prefix;
  std::optional<bool> use_gpu;
  bool enable_gradient_checkpointing;
  Precision precision;
  Recompute recompute;
  std::optional<bool> offload_base;  // unset for `auto`
  bool deterministic;
  std::optional<int64_t> memory_limit;    // bytes
  std::optional<double> memory_fraction;  // of the device; resolve_memory_limit applies both
  AutoCount pass_tokens;                  // the most tokens in a micro-batch
  bool share_prefix;
  double router_aux_loss_coef;
  bool portable_attention;  // a T4's attention method, on any GPU
  bool plain_kernels;       // a GPU runs the reference implementations
  double initial_loss_scale;
  OptimizerConfig optimizer;
  ClippingConfig gradient_clipping;
  SchedulerConfig learning_rate_scheduler;

  const ObjectiveTraits& objective() const { return traits_of(type); }
  bool samples_answers() const { return objective().samples(); }
  bool compares_answers() const { return objective().pairs() || objective().verdicts(); }
  const PolicyConfig& policy() const { return objective().value_head() ? reinforcement.ppo : reinforcement.grpo; }
  int64_t answers_per_prompt() const { return objective().samples_groups() ? reinforcement.generations : 1; }
  // Optimizer steps on each sampled batch.
  int64_t iterations() const { return samples_answers() ? policy().iterations : 1; }
  bool has_reference() const { return objective().reference; }
  // Whether only generated answers can give this score. An objective that samples answers has rewards of its own.
  bool needs_answers(std::string_view score) const {
    return is_task_score(score) || (score == "reward" && !samples_answers());
  }
  // Whether each evaluation in training generates and scores answers to the rows of this split.
  bool generates_on(std::string_view split) const {
    return !skip_all_evaluation &&
           (std::ranges::count(generate_on, split) > 0 || (split == "validation" && needs_answers(validation_metric)));
  }
};

struct GenerationConfig {
  std::optional<int64_t> max_new_tokens;
  bool do_sample;
  double temperature;
  int64_t top_k;
  double top_p;
  double repetition_penalty;
};

// Set by inherit_from_parent, in run/parent.h, and never by a setting.
struct Inheritance {
  std::optional<std::string> template_file;  // the parent run's own chat template, for rows that prove to be a chat
};

struct Config {
  std::string base_model;  // a folder or a hub id; presets are already resolved
  Paths dataset;
  Paths training_set;
  Paths validation_set;
  Paths test_set;
  std::vector<DatasetConfig> datasets;
  int64_t random_seed;
  std::optional<FeatureConfig> input_feature;  // both are absent only with prompt.chat or prompt.text
  std::optional<FeatureConfig> output_feature;
  PromptConfig prompt;
  PreprocessingConfig preprocessing;
  AdapterConfig adapter;
  std::optional<QuantizationConfig> quantization;
  ModelParameters model_parameters;
  BackendConfig backend;
  TrainerConfig trainer;
  GenerationConfig generation;
  std::optional<Inheritance> inheritance;  // unset: the pretrained adapter's own config overrules `adapter`

  bool classifies() const { return output_feature && output_feature->category; }
  std::optional<std::string> parent_template() const { return inheritance ? inheritance->template_file : std::nullopt; }
  int64_t split_seed() const { return preprocessing.split.seed.value_or(random_seed); }
  // The paths in `dataset`, `training_set` or `datasets`.
  Paths data_paths() const;
  Config without_held_out_sets() const;
  // A copy whose only data is one entry of `datasets`, with that entry's prompt and features.
  Config for_dataset(size_t index) const;

  // The model's context, as extended by RoPE scaling.
  int64_t stretched(int64_t context) const {
    return static_cast<int64_t>(static_cast<double>(context) * model_parameters.rope_factor);
  }
  // The most tokens in a row.
  int64_t max_length(int64_t context) const {
    return std::min(stretched(context), preprocessing.global_max_sequence_length.value_or(INT64_MAX));
  }
};

// How a config spells these values.
inline std::string name_of(TrainerType type) { return std::string(traits_of(type).name); }
inline std::string name_of(BackendType type) { return std::string(traits_of(type).name); }
std::string name_of(Precision precision);
std::string name_of(Recompute recompute);
std::string name_of(QuantType type);
// "nf4", "fp4", "int8" or "not quantised".
std::string describe_quantization(const std::optional<QuantizationConfig>& quantization);

}  // namespace finetune
