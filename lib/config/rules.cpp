#include "config/rules.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "config/compatibility.h"
#include "config/kinds.h"
#include "config/layout_rules.h"
#include "config/names.h"

namespace finetune {
namespace {

class RuleChecker {
 public:
  RuleChecker(const Config& config, const Node& root, Findings& findings)
      : config_(config), trainer_(config.trainer), root_(root), findings_(findings) {}

  void check_sections() {
    if (!root_.has("adapter")) {
      error("adapter", fmt::format("is required, since {}. Add `adapter: {{type: lora}}`.",
                                   config_.quantization ? "a base with `quantization` cannot itself be trained"
                                                        : "full fine-tuning is not supported"));
    }
    if (!config_.dataset.empty() && !config_.training_set.empty())
      error("training_set", "takes the place of `dataset`. Give only one.");
    for (const auto& [key, message] : find_conflicts(config_)) error(key, message);
  }

  void check_datasets() {
    if (config_.datasets.empty()) return;
    if (!config_.dataset.empty() || !config_.training_set.empty()) {
      error(config_.dataset.empty() ? "training_set" : "dataset",
            "cannot be combined with `datasets`. Add it to those.");
    }
    std::set<std::string> names;
    for (size_t index = 0; index < config_.datasets.size(); ++index) {
      const DatasetConfig& dataset = config_.datasets[index];
      const std::string key = fmt::format("datasets.{}", index);
      const Config own = config_.for_dataset(index);
      if (dataset.path.empty()) error(key + ".path", "is required. Name the file.");
      if (!names.insert(dataset.name).second) error(key + ".name", "is that of an earlier one. Give each its own.");
      if (own.classifies() != config_.classifies()) {
        error(key + ".output_features", "must be of `type: category` in all of `datasets`, or in none.");
      }
      if (dataset.input_feature || dataset.output_feature || !dataset.prompt.empty())
        check_layout(own, key, root_, findings_);
    }
    if (std::ranges::max(config_.datasets, {}, &DatasetConfig::weight).weight == 0) {
      error("datasets", "all have a weight of 0, which leaves nothing to train on. Raise one.");
    }
  }

  void check_objective() {
    const std::string& metric = trainer_.validation_metric;
    if ((metric == "accuracy" || metric == "f1_macro") && !config_.classifies()) {
      error("trainer.validation_metric", "needs an output feature of `type: category`. Use `loss`.");
    }
    if (metric == "preference_accuracy" && !trainer_.compares_answers()) {
      error("trainer.validation_metric", "needs a trainer.type for preferences. Use `loss`.");
    }
    if (metric == "reward" && !trainer_.samples_answers()) {
      error("trainer.validation_metric", "needs `trainer.type: grpo` or `ppo`. Use `loss`.");
    }
    if (trainer_.objective().supervised()) return;
    for (const char* key : {"adapter.dropout", "model_parameters.neftune_noise_alpha"}) {
      if (root_.has(key) && kinds::number(kinds::above(0)).read(*root_.find(key))) {
        note(key, fmt::format("no effect: `{}` trains without it, as in TRL.", name_of(trainer_.type)));
      }
    }
    if (trainer_.preference.ipo && trainer_.preference.dpo_label_smoothing > 0) {
      note("trainer.dpo_label_smoothing", "no effect, since the loss is IPO's.");
    }
    if (!trainer_.objective().reward_model()) return;
    if (trainer_.sample_answers > 0) note("trainer.sample_answers", "no effect, since a reward model does not answer.");
    for (const auto& [key, names] : {std::pair{"adapter.modules_to_save", &config_.adapter.modules_to_save},
                                     {"adapter.target_modules", &config_.adapter.target_modules}}) {
      if (std::ranges::count(*names, "lm_head") > 0)
        error(key, "names lm_head, which a reward model does not use. Remove it.");
    }
  }

  // PEFT wraps each of the two matrices in one way only.
  void check_embeddings() {
    const AdapterConfig& adapter = config_.adapter;
    if (adapter.pretrained_adapter_weights) return;
    const auto saves = [&](const char* matrix) { return std::ranges::count(adapter.modules_to_save, matrix) > 0; };
    const bool adds_tokens = !config_.model_parameters.new_tokens.empty();
    if (!adapter.trainable_token_indices.empty() && !adapter.modules_to_save.empty()) {
      error("adapter.trainable_token_indices", "cannot be combined with modules_to_save. Keep only one.");
    }
    if (adds_tokens && saves("embed_tokens") != saves("lm_head") && !trainer_.objective().reward_model()) {
      error("adapter.modules_to_save", "must name both embed_tokens and lm_head, or neither, beside new_tokens.");
    }
    if (std::ranges::count(adapter.target_modules, "lm_head") == 0) return;
    for (const auto& [conflicts, other] :
         {std::pair{saves("lm_head"), "modules_to_save: [lm_head]"},
          {adds_tokens || !adapter.trainable_token_indices.empty(), "new_tokens or trainable_token_indices"},
          {adapter.use_dora, "use_dora"},
          {adapter.init == LoraInit::Pissa || adapter.init == LoraInit::LoftQ, "this init_lora_weights"}}) {
      if (conflicts)
        error("adapter.target_modules", fmt::format("LoRA on lm_head cannot be combined with {}. Remove one.", other));
    }
  }

  void check_preprocessing() {
    const PreprocessingConfig& data = config_.preprocessing;
    if (data.sample_size && data.sample_ratio < 1) {
      error("preprocessing.sample_size", "cannot be combined with sample_ratio. Keep only one.");
    }
    const auto [training, validation, test] = data.split.probabilities;
    if (const double sum = training + validation + test; std::abs(sum - 1) > 1e-6) {
      error("preprocessing.split.probabilities", fmt::format("add up to {:.7g}. Make them add up to 1.", sum));
    } else if (training == 0) {
      error("preprocessing.split.probabilities", "leave no rows to train on. Make the first above 0.");
    }
    if (data.split.may_be_random() || data.split.type == SplitType::Fixed) return;
    if (!root_.has("preprocessing.split.column")) {
      error("preprocessing.split.column", "is required for this type of split. Name the column to split by.");
    } else if (data.split.type != SplitType::Hash && is_feature_column(data.split.column)) {
      error("preprocessing.split.column", "is one of the text features. Name a column of categories or dates.");
    }
  }

  void check_trainer() {
    if (trainer_.steps_per_checkpoint > 0 && trainer_.checkpoints_per_epoch > 0) {
      error("trainer.checkpoints_per_epoch", "cannot be combined with steps_per_checkpoint. Keep only one.");
    }
    check_update_size("batch_size", trainer_.batch_size);
    check_update_size("gradient_accumulation_steps", trainer_.gradient_accumulation_steps);
    if (const Node* most = root_.find("trainer.max_batch_size"); most != nullptr && trainer_.effective_batch_size) {
      const auto limit = kinds::number(kinds::from(1)).read(*most);
      if (limit && *limit < static_cast<double>(*trainer_.effective_batch_size)) {
        error("trainer.max_batch_size", "is below effective_batch_size. Raise it or remove it.");
      }
    }
    if (root_.has("trainer.validation_field") && config_.output_feature) {
      const std::string& field = root_.find("trainer.validation_field")->text;
      if (field != "combined" && field != config_.output_feature->name) {
        error("trainer.validation_field", fmt::format("must be `{}` or `combined`.", config_.output_feature->name));
      }
    }
  }

  void check_optimizer() {
    const OptimizerConfig& optimizer = trainer_.optimizer;
    if (optimizer.type != OptimizerType::Sgd && optimizer.momentum > 0) {
      error("trainer.optimizer.momentum", "belongs to `sgd`. Set trainer.optimizer.betas in its place.");
    }
    if (optimizer.nesterov && (optimizer.momentum == 0 || optimizer.dampening > 0)) {
      error("trainer.optimizer.nesterov", "needs `sgd` with a momentum and no dampening. Change those, or remove it.");
    }
    if (optimizer.momentum == 0 && optimizer.dampening > 0) {
      note("trainer.optimizer.dampening", "no effect without a momentum.");
    }
    const SchedulerConfig& schedule = trainer_.learning_rate_scheduler;
    if (schedule.wsd_warmup_fraction + schedule.wsd_stable_fraction > 1 + 1e-9) {
      error("trainer.learning_rate_scheduler.wsd_stable_fraction",
            "and wsd_warmup_fraction add up to more than 1. Lower one.");
    }
    const bool own_warmup = schedule.decay == Decay::OneCycle || schedule.decay == Decay::WarmupStableDecay;
    if (own_warmup && (schedule.warmup_fraction + schedule.warmup_evaluations > 0 || schedule.warmup_updates > 0)) {
      note("trainer.learning_rate_scheduler.decay", "has a warm-up of its own, so the warmup keys have no effect.");
    }
  }

  void check_rope_scaling() {
    const ModelParameters& model = config_.model_parameters;
    if (model.rope_type.empty() == (model.rope_factor == 1)) return;
    error("model_parameters.rope_scaling",
          "needs both a type and a factor above 1, such as `{rope_type: linear, factor: 2}`.");
  }

  void note_risky_defaults() {
    if (!root_.has("trainer"))
      findings_.note("there is no trainer section: Ludwig would not train, but finetune does.");
    if (!root_.has("trainer.learning_rate")) {
      findings_.note("trainer.learning_rate is Ludwig's default of 0.001, which is high for LoRA; 0.0002 is usual.");
    }
    if (!root_.has("trainer.epochs") && !trainer_.train_steps && !trainer_.max_updates) {
      findings_.note("trainer.epochs is Ludwig's default of 100; 1 to 3 is usual.");
    }
    if (!root_.has("preprocessing.split.probabilities") && config_.preprocessing.split.type != SplitType::Fixed &&
        !sets_are_given()) {
      findings_.note(
          "preprocessing.split.probabilities is Ludwig's default of [0.7, 0.1, 0.2], which holds out 30% of "
          "the rows.");
    }
  }

  void note_idle_settings() {
    const BackendConfig& backend = config_.backend;
    if (backend.type != BackendType::Pipeline) {
      const std::string message =
          fmt::format("no effect, since the backend is {}, not pipeline.", name_of(backend.type));
      if (!backend.device_map.empty()) note("backend.device_map", message);
      if (!backend.max_memory.empty()) note("backend.max_memory", message);
    }
    if (trainer_.train_steps && trainer_.max_updates) {
      note("trainer.train_steps", "no effect, since trainer.max_updates is set.");
    }
    if (trainer_.enable_gradient_checkpointing && trainer_.recompute == Recompute::None) {
      note("trainer.enable_gradient_checkpointing", "no effect, since trainer.recompute is none.");
    }
    const SplitConfig& split = config_.preprocessing.split;
    if (split.may_be_random() && sets_are_given() && split.probabilities != std::array{0.7, 0.1, 0.2}) {
      note("preprocessing.split.probabilities", "no effect, since the sets are given.");
    }
    if (split.type == SplitType::Random && split.column != "split") {
      note("preprocessing.split.column", "no effect, since preprocessing.split.type is random.");
    }
  }

 private:
  void error(std::string_view key, std::string_view message) { findings_.error(origin_of(root_, key), message); }
  void note(std::string_view key, std::string_view message) { findings_.note(origin_of(root_, key), message); }

  bool sets_are_given() const {
    return !config_.training_set.empty() || !config_.validation_set.empty() || !config_.test_set.empty();
  }

  bool is_feature_column(const std::string& column) const {
    return (config_.input_feature && config_.input_feature->column == column) ||
           (config_.output_feature && config_.output_feature->column == column && !config_.classifies());
  }

  void check_update_size(std::string_view key, AutoCount factor) {
    const AutoCount rows = trainer_.effective_batch_size;
    if (!rows || !factor || *rows % *factor == 0) return;
    error("trainer.effective_batch_size",
          fmt::format("{} is not a multiple of {}, which is {}. Change one, or make it `auto`.", *rows, key, *factor));
  }

  const Config& config_;
  const TrainerConfig& trainer_;
  const Node& root_;
  Findings& findings_;
};

}  // namespace

void check_rules(const Config& config, const Node& root, Findings& findings) {
  RuleChecker checker(config, root, findings);
  checker.check_sections();
  checker.check_datasets();
  if (config.datasets.empty() || root.has("prompt") || root.has("input_features") || !config.input_feature)
    check_layout(config, "", root, findings);
  checker.check_objective();
  checker.check_embeddings();
  checker.check_preprocessing();
  checker.check_trainer();
  checker.check_optimizer();
  checker.check_rope_scaling();
  checker.note_risky_defaults();
  checker.note_idle_settings();
}

}  // namespace finetune
