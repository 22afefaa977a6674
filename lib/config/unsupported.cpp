#include "config/unsupported.h"

// One row a key. To implement one, declare it in settings.cpp and remove its row.
namespace finetune {
namespace {

constexpr const char* kAny = "*";
constexpr const char* kOnlyNull = "";

constexpr const char* kUnused = "";
constexpr const char* kLauncher = "ranks come from --nproc and --nnodes, or from torchrun or Slurm";
constexpr const char* kOwnTokenizer = "the base model's own tokenizer is used, without padding";
constexpr const char* kOwnLabels = "the labels are those of the training rows, and every answer is one";
constexpr const char* kPlainMoments = "the optimizer's moments are plain float32";

void add_feature_keys(std::vector<UnsupportedKey>& keys, const std::string& feature) {
  const std::vector<UnsupportedKey> own = {
      {"active", "true", "the one input and the one output are always used"},
      {"proc_column", kAny, kUnused},
      {"preprocessing.tokenizer", kAny, kOwnTokenizer},
      {"preprocessing.pretrained_model_name_or_path", kAny, kOwnTokenizer},
      {"preprocessing.padding", kAny, kOwnTokenizer},
      {"preprocessing.padding_symbol", kAny, kOwnTokenizer},
      {"preprocessing.unknown_symbol", kAny, kOwnTokenizer},
      {"preprocessing.vocab_file", kAny, kOwnTokenizer},
      {"preprocessing.most_common", kAny, kOwnTokenizer},
      {"preprocessing.ngram_size", kAny, kOwnTokenizer},
      {"preprocessing.computed_fill_value", kAny, kUnused},
      {"preprocessing.cache_encoder_embeddings", kAny, kUnused},
      {"preprocessing.compute_idf", kAny, kUnused},
      {"preprocessing.prompt.template", kOnlyNull, "the template belongs in the top-level prompt.template"},
      {"preprocessing.prompt.task", kOnlyNull, "the task belongs in the top-level prompt.task"},
      {"preprocessing.prompt.retrieval", kAny, kUnused},
  };
  for (const UnsupportedKey& row : own) keys.push_back({feature + "." + row.key, row.harmless, row.reason});
}

void add_generation_keys(std::vector<UnsupportedKey>& keys) {
  const auto add = [&](const char* harmless, const char* reason, const std::vector<std::string>& names) {
    for (const std::string& name : names) keys.push_back({"generation." + name, harmless, reason});
  };
  constexpr const char* kPlain = "answers are greedy, or sampled by temperature, top_k, top_p and repetition_penalty";
  add("1", kPlain, {"num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"});
  add("0", kPlain,
      {"min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "penalty_alpha"});
  add(kOnlyNull, kPlain,
      {"max_time", "bad_words_ids", "force_words_ids", "forced_bos_token_id", "forced_eos_token_id",
       "forced_decoder_ids", "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens",
       "sequence_bias"});
  add(kOnlyNull, "answers end at the model's own end tokens", {"eos_token_id"});
  add("32", "generation.max_new_tokens sets the length", {"max_length"});
  add(kAny, kUnused,
      {"length_penalty", "diversity_penalty", "early_stopping", "renormalize_logits", "remove_invalid_values",
       "use_cache", "prompt_lookup_num_tokens", "pad_token_id", "bos_token_id"});
}

std::vector<UnsupportedKey> make_table() {
  std::vector<UnsupportedKey> keys = {
      {"ludwig_version", kAny, kUnused},
      {"hyperopt", kAny, "only `finetune sweep` reads it"},
      {"defaults.*", kAny, "there is no such feature"},
      {"trust_remote_code", kAny, "no code from a model's folder is ever run"},
      {"is_multimodal", "false", "only text models are supported"},
      {"adapters", kOnlyNull, "one adapter is trained, which `adapter` describes"},
      {"preset", kOnlyNull, "presets for whole configs are not supported"},

      {"input_features.0.tied", kOnlyNull, "there is no other input to tie to"},
      {"input_features.0.encoder.type", "passthrough", "the base model reads the text itself"},
      {"input_features.0.encoder.*", kAny, kUnused},
      {"output_features.0.decoder.type", "text_extractor|category_extractor|classifier",
       "the answer is generated text, or the likeliest label"},
      {"output_features.0.decoder.*", kAny, kUnused},
      {"output_features.0.loss.type", "next_token_softmax_cross_entropy|softmax_cross_entropy",
       "the loss is next-token cross-entropy"},
      {"output_features.0.loss.weight", "1", "the loss cannot be scaled"},
      {"output_features.0.loss.class_weights", kOnlyNull, "tokens cannot be weighted"},
      {"output_features.0.loss.robust_lambda", "0", "the loss is plain cross-entropy"},
      {"output_features.0.loss.confidence_penalty", "0", "the loss is plain cross-entropy"},
      {"output_features.0.loss.class_similarities*", "0", "the loss is plain cross-entropy"},
      {"output_features.0.loss.unique", kAny, kUnused},
      {"output_features.0.preprocessing.vocab", kAny, kOwnLabels},
      {"output_features.0.preprocessing.fallback_label", kAny, kOwnLabels},
      {"output_features.0.top_k", kAny, kUnused},
      {"output_features.0.calibration", "false", "probabilities are not calibrated"},
      {"output_features.0.class_similarities", kAny, kUnused},
      {"output_features.0.default_validation_metric", kAny, kUnused},
      {"output_features.0.dependencies", kAny, kUnused},
      {"output_features.0.input_size", kAny, kUnused},
      {"output_features.0.num_classes", kAny, kUnused},
      {"output_features.0.reduce_*", kAny, kUnused},

      {"prompt.retrieval.type", kOnlyNull, "few-shot retrieval is not supported"},
      {"prompt.retrieval.k", "0", "few-shot retrieval is not supported"},
      {"prompt.retrieval.model_name", kOnlyNull, "few-shot retrieval is not supported"},
      {"prompt.retrieval.index_name", kAny, kUnused},
      {"preprocessing.oversample_minority", kOnlyNull, "classes are not balanced"},
      {"preprocessing.undersample_majority", kOnlyNull, "classes are not balanced"},

      {"adapter.bias_type", "none", "biases stay frozen"},
      {"adapter.eva_config", kAny, kUnused},
      {"adapter.layer_replication", kOnlyNull, "layers cannot be repeated"},
      {"adapter.postprocessor.progressbar", kAny, kUnused},

      {"quantization.llm_int8_threshold", kAny, "activations are never cut to 8 bits"},
      {"quantization.llm_int8_has_fp16_weight", kAny, kUnused},
      {"quantization.backend", "bitsandbytes", "only bitsandbytes' formats are supported"},
      {"quantization.mode", kOnlyNull, "torchao's formats are not supported"},
      {"quantization.qat", "false", "quantisation-aware training is not supported"},

      {"backend.trainer", kAny, kLauncher},
      {"backend.processor", kAny, kLauncher},
      {"backend.loader", kAny, kLauncher},
      {"backend.preprocessor_kwargs", kAny, kLauncher},
      {"backend.credentials", kAny, "data is read from local files and the hub"},
      {"backend.cache_*", kAny, "the cache is where FINETUNE_CACHE says"},
      {"backend.zero_optimization", kAny, "backend.type: fsdp shards the model"},
      {"backend.fp16", kAny, "trainer.precision sets the precision"},
      {"backend.bf16", kAny, "trainer.precision sets the precision"},
      {"backend.compression_training", kOnlyNull, "DeepSpeed's compression is not supported"},

      {"trainer.max_batch_size", kAny, "memory is planned in tokens, not in batches"},
      {"trainer.validation_field", kAny, kUnused},
      {"trainer.regularization_type", kAny, kUnused},
      {"trainer.regularization_lambda", "0", "the only penalty on weights is trainer.optimizer.weight_decay"},
      {"trainer.use_mixed_precision", kAny, "trainer.precision sets the precision"},
      {"trainer.compile", kAny, "the kernels are already compiled"},
      {"trainer.enable_profiling", kAny, "there is no built-in profiler"},
      {"trainer.profiler", kAny, "there is no built-in profiler"},
      {"trainer.increase_batch_size_on_plateau", "0", "an update's size never changes"},
      {"trainer.increase_batch_size_*", kAny, kUnused},
      {"trainer.layers_to_freeze_regex", kOnlyNull, "the base is frozen, and adapter.target_modules says what trains"},
      {"trainer.bucketing_field", kOnlyNull, "rows are not padded, so they are not grouped by length"},
      {"trainer.base_learning_rate", kAny, kUnused},
      {"trainer.packing*", kAny, "rows are always packed"},
      {"trainer.loss_balancing*", kAny, kUnused},
      {"trainer.modality_dropout", "0", "there is one input, which is never dropped"},
      {"trainer.contrastive_pretrain_epochs", "0", "contrastive pretraining is not supported"},
      {"trainer.contrastive_pretrain_*", kAny, kUnused},
      {"trainer.model_soup", "false", "checkpoints are not averaged"},
      {"trainer.model_soup_*", kAny, kUnused},
      {"trainer.beta", kAny, "this trainer.type has none"},

      {"trainer.optimizer.amsgrad", "false", "AMSGrad is not supported"},
      {"trainer.optimizer.block_wise", kAny, kPlainMoments},
      {"trainer.optimizer.percentile_clipping", "100", "only trainer.gradient_clipping clips"},

      {"trainer.learning_rate_scheduler.reduce_eval_metric", "loss|perplexity", "a plateau is judged by the loss"},
      {"trainer.learning_rate_scheduler.wsd_decay_fraction", kAny, "the decay takes the rest of the run"},
  };
  add_feature_keys(keys, "input_features.0");
  add_feature_keys(keys, "output_features.0");
  add_generation_keys(keys);
  return keys;
}

}  // namespace

const std::vector<UnsupportedKey>& unsupported_keys() {
  static const std::vector<UnsupportedKey> table = make_table();
  return table;
}

}  // namespace finetune
