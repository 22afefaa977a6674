#include "config/settings.h"

// The settings under `trainer`. In their help, a step is an optimizer step, and a batch is `batch_size` rows.
namespace finetune {
namespace {

using namespace kinds;

Kind<double> positive() { return number(above(0)); }
Kind<double> not_negative() { return number(from(0)); }
Kind<double> fraction() { return number(from(0), up_to(1)); }
Kind<AutoCount> auto_count() { return optional(integer(1), "auto"); }
Kind<std::optional<int64_t>> optional_count() { return optional(integer(1)); }
Kind<Recompute> checkpointing_modes() { return enumeration<Recompute>({"auto", "none", "partial", "full", "offload"}); }

// One of some words, kept as text. Aliases follow a word after `|`.
Kind<std::string> one_word_of(const std::vector<std::string>& spellings) {
  Names<std::string> names;
  for (const std::string& aliases : spellings)
    for (const std::string& alias : split(aliases, '|')) names.emplace_back(alias, split(aliases, '|')[0]);
  return choice(names);
}

// The section, for the settings of one objective.
Section only_for(std::string_view objective, const Section& add, const TrainerConfig& trainer) {
  return add.when([objective, &trainer] { return trainer.objective().name == objective; });
}

void declare_preferences(const Section& add, TrainerConfig& trainer) {
  PreferenceConfig& own = trainer.preference;
  const Section compared = add.when([&] { return trainer.compares_answers(); });
  compared("rejected_column", own.rejected_column, "rejected", name(),
           "For preferences: the rejected answer's column.");
  const Section dpo = only_for("dpo", add, trainer);
  dpo("dpo_beta", own.dpo_beta, "0.1", positive(),
      "A higher beta keeps the model nearer the reference model. `trainer.beta` is short for each objective's beta.");
  dpo("dpo_label_smoothing", own.dpo_label_smoothing, "0.0", number(from(0), below(0.5)),
      "The fraction of pairs that are assumed to be labelled the wrong way round.");
  dpo("dpo_loss_type", own.ipo, "sigmoid", enumeration<bool>({"sigmoid", "ipo"}), "DPO's loss, or IPO's loss.");
  const Section simpo = only_for("simpo", add, trainer);
  simpo("simpo_beta", own.simpo_beta, "2.0", positive(), "The reward is beta times an answer's mean log-probability.");
  simpo("simpo_gamma", own.simpo_gamma, "0.5", not_negative(), "The target margin between a pair's two rewards.");
  only_for("orpo", add, trainer)("orpo_beta", own.orpo_beta, "0.1", not_negative(), "The odds-ratio loss's weight.");
  const Section kto = only_for("kto", add, trainer);
  kto("kto_beta", own.kto_beta, "0.1", positive(), "A higher beta keeps the model nearer the reference model.");
  kto("desirable_weight", own.desirable_weight, "1.0", not_negative(), "For `kto`: a desirable answer's weight.");
  kto("undesirable_weight", own.undesirable_weight, "1.0", not_negative(),
      "For `kto`: an undesirable answer's weight.");
  kto("label_column", own.label_column, "label", name(), "For `kto`: the column that marks an answer as desirable.");
  const Section reward = add.when([&] { return trainer.objective().reward_model(); });
  reward("margin_column", own.margin_column, "margin", optional(name()),
         "For `reward`: an optional column of margins, by which the chosen answer should outscore the rejected.");
  const Section paired = add.when([&] { return trainer.objective().pairs() && !trainer.objective().reward_model(); });
  paired("sft_weight", own.sft_weight, "0.0", not_negative(),
         "The weight of an added supervised loss on the chosen answers. `orpo` adds 1 to this weight.");
  paired("sft_average", own.sft_by_answer, "token", enumeration<bool>({"token", "answer"}),
         "Whether the supervised loss is a mean over tokens or over answers.");
  const Section referenced = add.when([&] { return trainer.compares_answers() && trainer.has_reference(); });
  referenced("reference", own.base_is_reference, "start", enumeration<bool>({"start", "base"}),
             "The reference model: the model as the run began, or the base without `pretrained_adapter_weights`.");
}

void declare_reward(const Section& add, RewardConfig& reward, const fs::path& folder) {
  add("type", reward.type, "exact_match",
      enumeration<RewardType>({"exact_match", "number", "regex", "json", "length", "model"}),
      "For `grpo` and `ppo`: a [reward function](objectives.md#rewards). The rewards in the list are summed.");
  add("weight", reward.weight, "1.0", number(from(-1e6), up_to(1e6)), "The reward's weight in the sum.");
  add("pattern", reward.pattern, "null", optional(text()), "For `regex`: the pattern to search for in the answer.");
  add("keys", reward.keys, "null", {"a list of names, or `null`", any_list_of(name()).read},
      "For `json`: the keys that the answer must have.");
  add("target", reward.target, "null", optional_count(), "For `length`: the answer's target length in tokens.");
  add.changeable()("path", reward.path, "null", optional(file_path(folder)), "For `model`: a reward run's directory.");
}

void declare_reinforcement(const Section& add, TrainerConfig& trainer, const fs::path& folder) {
  ReinforcementConfig& own = trainer.reinforcement;
  const Section grpo = only_for("grpo", add, trainer);
  grpo("grpo_num_generations", own.generations, "4", integer(2, 1024), "The answers to sample for each prompt.");
  grpo("grpo_beta", own.grpo.beta, "0.04", not_negative(), "The weight of the KL divergence from the reference model.");
  grpo("grpo_epsilon", own.grpo.epsilon, "0.2", fraction(), "A token's probability ratio is clipped to 1 ± epsilon.");
  grpo("grpo_iterations", own.grpo.iterations, "1", integer(1, 1000), "The steps to take on each sampled batch.");
  const Section ppo = only_for("ppo", add, trainer);
  ppo("ppo_beta", own.ppo.beta, "0.05", not_negative(), "The weight of the KL penalty in each token's reward.");
  ppo("ppo_epsilon", own.ppo.epsilon, "0.2", fraction(), "The clip range of the probability ratio and of the value.");
  ppo("ppo_iterations", own.ppo.iterations, "4", integer(1, 1000), "The steps to take on each sampled batch.");
  ppo("ppo_gamma", own.gamma, "1.0", fraction(), "The discount factor for each token.");
  ppo("ppo_lambda", own.lambda, "0.95", fraction(), "The λ of generalised advantage estimation (GAE).");
  ppo("ppo_value_weight", own.value_weight, "0.1", not_negative(), "The weight of the value head's loss.");
  const Section rewards = add.when([&] { return trainer.samples_answers(); }) / "rewards";
  for (size_t i = 0; i < own.rewards.size(); ++i) declare_reward(rewards / std::to_string(i), own.rewards[i], folder);
}

void declare_loop(const Section& add, TrainerConfig& trainer) {
  const Section changeable = add.changeable();
  add("learning_rate", trainer.learning_rate, "0.001", or_word(fraction(), "auto", [] { return 1e-4; }),
      "The peak learning rate; `auto` means 0.0001.");
  add("learning_rate_scaling", trainer.learning_rate_scaling, "constant",
      enumeration<RateScaling>({"constant", "sqrt", "linear"}),
      "How the learning rate grows with the number of data-parallel ranks.");
  changeable("epochs", trainer.epochs, "100", integer(1), "The number of epochs to train for.");
  changeable("train_steps", trainer.train_steps, "null", optional_count(),
             "The number of batches to train on, in place of `epochs`. As in Ludwig, this key counts batches.");
  changeable("max_updates", trainer.max_updates, "null", optional_count(),
             "The number of optimizer steps, in place of `epochs` and `train_steps`: Hugging Face's `max_steps`.");
  add("batch_size", trainer.batch_size, "1", auto_count(),
      "The rows in a batch, on each rank. Batches set the size of a step; `pass_tokens` sets the memory in use.");
  add("gradient_accumulation_steps", trainer.gradient_accumulation_steps, "auto", auto_count(),
      "The batches in an optimizer step.");
  add("effective_batch_size", trainer.effective_batch_size, "auto", auto_count(),
      "The rows in an optimizer step, over all ranks.");
  add("should_shuffle", trainer.should_shuffle, "true", boolean(), "Shuffles the training rows every epoch.");
  add("group_by_prefix", trainer.group_by_prefix, "false", boolean(),
      "Keeps rows that share a long prefix together when shuffling, so that one step computes the prefix once.");
}

void declare_evaluation(const Section& add, TrainerConfig& trainer) {
  add("steps_per_checkpoint", trainer.steps_per_checkpoint, "0", integer(0),
      "The batches between evaluations; 0 leaves the interval to `checkpoints_per_epoch`.");
  add("checkpoints_per_epoch", trainer.checkpoints_per_epoch, "0", integer(0), "Evaluations per epoch; 0 means one.");
  add("validation_metric", trainer.validation_metric, "loss",
      score_name(one_word_of(
          {"loss|null|perplexity|next_token_perplexity", "accuracy", "f1_macro|f1", "preference_accuracy", "reward"})),
      "The [score](scores.md#choosing-by-a-score) on the validation rows that selects the best adapter.");
  add.changeable()(
      "generate_on", trainer.generate_on, "null", any_list_of(one_word_of({"training", "validation", "test"})),
      "The splits whose answers each evaluation generates and scores, besides any that `validation_metric` needs.");
  add("early_stop", trainer.early_stop, "5", integer(-1),
      "Stops training after this many evaluations without a better `validation_metric`; -1 or 0 never stops.");
  add("eval_steps", trainer.eval_steps, "null", optional_count(), "The most batches in one evaluation.");
  add("eval_batch_size", trainer.eval_batch_size, "2", auto_count(), "The rows in a batch that `eval_steps` counts.");
  add.changeable()("evaluate_training_set", trainer.evaluate_training_set, "false", boolean(),
                   "Evaluates on the training rows too.");
  add("skip_all_evaluation", trainer.skip_all_evaluation, "false", boolean(),
      "Skips evaluation, and keeps the last adapter in place of the best adapter.");
  add.changeable()("sample_answers", trainer.sample_answers, "0", integer(0),
                   "After training, answers this many held-out prompts, without and with the adapter.");
}

void declare_engine(const Section& add, TrainerConfig& trainer) {
  add("use_gpu", trainer.use_gpu, "null", optional(boolean()),
      "`true` requires a GPU, and `false` uses the CPU. `--device` overrides this key.");
  add("precision", trainer.precision, "auto", precisions(true),
      "The dtype of the matmuls. `auto` is float32 on a CPU. On a GPU, `auto` is `bnb_4bit_compute_dtype` if given, "
      "else bfloat16, or float16 on a GPU without bfloat16.");
  add("initial_loss_scale", trainer.initial_loss_scale, "65536", number(above(0), up_to(1e38)),
      "For float16: the first value of the dynamic loss scale.");
  add("memory_limit", trainer.memory_limit, "null", optional(byte_size()),
      "The most memory to reserve on each device, without the CUDA context; `null` means the free memory.");
  add("memory_fraction", trainer.memory_fraction, "null", optional(number(above(0), up_to(1))),
      "The limit as a fraction of the device's memory. With `memory_limit` too, the lower limit applies.");
  add("recompute", trainer.recompute, "auto", checkpointing_modes(),
      "Gradient checkpointing: which activations the backward pass recomputes, or fetches from host memory.");
  add("enable_gradient_checkpointing", trainer.enable_gradient_checkpointing, "false", boolean(),
      "Ludwig's switch for gradient checkpointing, which applies when `recompute` is `auto`.");
  add("offload_base", trainer.offload_base, "auto", optional(boolean(), "auto"),
      "[Streams frozen layers](performance.md#a-base-larger-than-the-card) from host memory to the GPU. `auto` streams "
      "as many as it must, or as make the run faster; `true` streams all.");
  add("pass_tokens", trainer.pass_tokens, "auto", auto_count(), "The most tokens in a micro-batch, on each rank.");
  add("share_prefix", trainer.share_prefix, "true", boolean(),
      "Computes a prefix that several rows share once per micro-batch, not once per row.");
  add("router_aux_loss_coef", trainer.router_aux_loss_coef, "0", number(from(0)),
      "The weight of the loss that evens out the use of a mixture's experts. Above 0, each step runs forward twice.");
  add("portable_attention", trainer.portable_attention, "false", boolean(),
      "Uses the attention method of a T4 on any GPU.");
  add("kernels", trainer.plain_kernels, "auto", enumeration<bool>({"auto", "plain"}),
      "`plain` runs each op's slow reference implementation in LibTorch, for a GPU that fails the self-check.");
  add("deterministic", trainer.deterministic, "false", boolean(),
      "Makes a GPU run reproducible bit for bit. A CPU run is always reproducible.");
}

void declare_optimizer(const Section& add, OptimizerConfig& optimizer) {
  const std::vector<std::string> unsupported =
      split("adadelta adagrad adamax nadam rmsprop lamb lars lbfgs radam adafactor schedule_free_adamw muon soap", ' ');
  add("type", optimizer.type, "adam", enumeration<OptimizerType>({"adam", "adamw", "sgd", "lion"}, unsupported),
      "The optimizer. A paged or 8-bit name, such as `paged_adamw_8bit`, runs as the plain optimizer.");
  add("betas", optimizer.betas, "[0.9, 0.999]", list_of<2>(number(from(0), below(1))),
      "The decay rates of Adam's two moments.");
  add("eps", optimizer.eps, "1e-8", positive(), "The epsilon in Adam's denominator.");
  add("weight_decay", optimizer.weight_decay, "0.0", not_negative(),
      "An L2 penalty under `adam` and `sgd`, and decoupled weight decay under `adamw` and `lion`.");
  add("momentum", optimizer.momentum, "0.0", number(from(0), below(1)), "For `sgd`: the momentum factor.");
  add("dampening", optimizer.dampening, "0.0", fraction(), "For `sgd`: the dampening of the momentum, as in PyTorch.");
  add("nesterov", optimizer.nesterov, "false", boolean(), "For `sgd`: uses Nesterov momentum.");
}

void declare_clipping(const Section& add, ClippingConfig& clipping) {
  const auto limit = optional(positive());
  add("clipglobalnorm", clipping.clipglobalnorm, "0.5", limit,
      "The largest norm of the whole gradient. `gradient_clipping: null` turns all clipping off.");
  add("clipnorm", clipping.clipnorm, "null", limit, "A second limit on the norm of the whole gradient.");
  add("clipvalue", clipping.clipvalue, "null", limit, "The largest magnitude of a gradient's element, applied last.");
}

void declare_schedule(const Section& add, SchedulerConfig& schedule) {
  add("warmup_fraction", schedule.warmup_fraction, "0.0", fraction(),
      "The warm-up, in which the learning rate rises from 0, as a fraction of the run.");
  add("warmup_evaluations", schedule.warmup_evaluations, "0", not_negative(), "The warm-up in evaluation intervals.");
  add("warmup_updates", schedule.warmup_updates, "0", integer(0),
      "The warm-up in steps: Hugging Face's `warmup_steps`. The longest of the three warm-ups applies.");
  add("max_warmup_updates", schedule.max_warmup_updates, "null", optional_count(), "The most steps in the warm-up.");
  add("warmup_rounding", schedule.warmup_rounding, "auto", enumeration<WarmupRounding>({"auto", "up", "down"}),
      "Rounds the warm-up to whole steps: `up` as in Transformers, or `down` as in Axolotl, where 1 becomes 2. "
      "`auto` rounds up for `cosine_once`, and otherwise does not round, as in Ludwig.");
  add("decay", schedule.decay, "null",
      enumeration<Decay>({"null|false", "linear", "cosine", "cosine_once", "exponential|true", "one_cycle",
                          "inverse_sqrt", "inverse_sqrt_from_peak", "polynomial", "wsd"}),
      "How the learning rate falls after the warm-up. `cosine` restarts every `t_0` batches; `cosine_once` is Hugging "
      "Face's `cosine`, and falls over the whole run. `inverse_sqrt_from_peak` is Hugging Face's `inverse_sqrt`. "
      "`one_cycle` and `wsd` have their own warm-up.");
  add("decay_rate", schedule.decay_rate, "0.96", fraction(), "For `exponential`: the factor per `decay_steps`.");
  add("decay_steps", schedule.decay_steps, "10000", integer(1), "For `exponential`: the batches per factor.");
  add("staircase", schedule.staircase, "false", boolean(), "For `exponential`: decays in jumps, not smoothly.");
  add("t_0", schedule.t_0, "null", optional_count(),
      "For `cosine`: the batches in the first period; `null` means one evaluation interval.");
  add("t_mult", schedule.t_mult, "1", integer(1), "For `cosine`: the factor by which each period grows.");
  add("eta_min", schedule.eta_min, "0.0", fraction(), "For `cosine` and `cosine_once`: the lowest learning rate.");
  add("max_lr", schedule.max_lr, "null", optional(fraction()),
      "For `one_cycle`: replaces `learning_rate` as the peak.");
  add("pct_start", schedule.pct_start, "0.3", fraction(), "For `one_cycle`: the warm-up as a fraction of the run.");
  add("div_factor", schedule.div_factor, "25.0", positive(), "For `one_cycle`: the peak divided by the first rate.");
  add("final_div_factor", schedule.final_div_factor, "10000.0", positive(),
      "For `one_cycle`: the first learning rate divided by the last.");
  add("inverse_sqrt_warmup_steps", schedule.inverse_sqrt_warmup_steps, "4000", integer(1),
      "For `inverse_sqrt`: the learning rate is divided by sqrt(max(batches done, this value)).");
  add("polynomial_power", schedule.polynomial_power, "1.0", positive(), "For `polynomial`: the exponent.");
  add("polynomial_end_lr", schedule.polynomial_end_lr, "0.0", fraction(),
      "For `polynomial`: the last learning rate, as a fraction of the peak.");
  add("wsd_warmup_fraction", schedule.wsd_warmup_fraction, "0.1", fraction(),
      "For `wsd` (warm-up, stable, decay): the warm-up as a fraction of the run.");
  add("wsd_stable_fraction", schedule.wsd_stable_fraction, "0.8", fraction(),
      "For `wsd`: the fraction of the run at the peak. The learning rate then falls to 0 on a half cosine.");
  add("reduce_on_plateau", schedule.reduce_on_plateau, "0", integer(0),
      "Reduces the learning rate when the loss stops falling, up to this many times.");
  add("reduce_on_plateau_patience", schedule.reduce_on_plateau_patience, "10", integer(0),
      "The evaluations without a lower loss before the learning rate is reduced.");
  add("reduce_on_plateau_rate", schedule.reduce_on_plateau_rate, "0.1", fraction(), "The factor of each reduction.");
  add("reduce_eval_split", schedule.reduce_eval_split, "training", one_word_of({"training", "validation", "test"}),
      "The split whose loss is watched for a plateau.");
}

}  // namespace

void declare_trainer(const Section& add, TrainerConfig& trainer, const fs::path& folder) {
  std::vector<std::string> objectives;
  for (const ObjectiveTraits& objective : kObjectives) objectives.emplace_back(objective.name);
  add("type", trainer.type, "finetune", enumeration<TrainerType>(objectives, {"none"}),
      "The [training objective](objectives.md). `finetune` is supervised fine-tuning.");
  declare_preferences(add, trainer);
  declare_reinforcement(add, trainer, folder);
  declare_loop(add, trainer);
  declare_evaluation(add, trainer);
  declare_engine(add.changeable(), trainer);
  declare_optimizer(add / "optimizer", trainer.optimizer);
  declare_clipping(add / "gradient_clipping", trainer.gradient_clipping);
  declare_schedule(add / "learning_rate_scheduler", trainer.learning_rate_scheduler);
}

Kind<Precision> precisions(bool with_fp8) {
  std::vector<std::string> names = {"auto|null", "float32|fp32", "float16|fp16", "bfloat16|bf16"};
  if (with_fp8) names.emplace_back("fp8");
  return enumeration<Precision>(names);
}

std::string name_of(Precision precision) { return precisions(true).write(precision); }
std::string name_of(Recompute recompute) { return checkpointing_modes().write(recompute); }

}  // namespace finetune
