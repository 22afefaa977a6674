#include <random>

#include "config/compatibility.h"
#include "config/rules.h"
#include "config/settings.h"
#include "sample.h"

namespace finetune::testing {

TEST_CASE("every problem is reported at once, in the file's order") {
  const auto lines = split(error_on("backend: ray\n"
                                    "quantization: {bits: 4}\n"
                                    "trainer:\n"
                                    "  learning_rte: 0.1\n"
                                    "  epochs: many\n"
                                    "  batch_size: 2\n"
                                    "  batch_size: 4\n"
                                    "preprocessing:\n"
                                    "  split_probabilities: [0.8, 0.1, 0.2]\n"),
                           '\n');
  REQUIRE(lines.size() == 6);
  CHECK_THAT(lines[1], Contains(":5: backend") && Contains("`quantization`") && Contains("--backend local"));
  CHECK_THAT(lines[2], Contains(":8: trainer.learning_rte") && Contains("`learning_rate`"));
  CHECK_THAT(lines[3], Contains(":9: trainer.epochs: must be a whole number from 1, not `many`"));
  CHECK_THAT(lines[4], Contains(":11: trainer.batch_size: is also given on line 10"));
  CHECK_THAT(lines[5], Contains(":13: preprocessing.split_probabilities: add up to 1.1"));
}

TEST_CASE("each rule names its cause") {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"base_model=null"}, "base_model: is required"},
      {{"model_type=ecd"}, "`ecd` is not supported"},
      {{"adapter=null"}, "full fine-tuning"},
      {{"adapter=null", "quantization.bits=4"}, "`quantization`"},
      {{"input_features=[]"}, "input_features: is required"},
      {{"input_features={name: a}"}, "must be a list"},
      {{"input_features.1.name=b"}, "has 2 features"},
      {{"output_features.0.type=number"}, "`number` is not supported"},
      {{"trainer=5"}, "must be a section"},
      {{"epochs=1"}, "Did you mean `trainer.epochs`"},
      {{"trainer.loss_type=ipo"}, "Did you mean `dpo_loss_type`"},
      {{"adapter.lora_alpha=1"}, "Did you mean `alpha`"},
      {{"adapter.target_modules='.*proj'"}, "a list of module names"},
      {{"adapter.target_modules=[all-linear, q_proj]"}, "Give it alone"},
      {{"adapter.target_parameters=[experts.down_proj]", "adapter.dropout=0.1"}, "adapter.dropout: cannot be combined"},
      {{"adapter.target_parameters=[experts.down_proj]", "adapter.use_dora=true"}, "adapter.use_dora: cannot be"},
      {{"dataset=a", "training_set=b"}, "Give only one"},
      {{"prompt.template={question}"}, "Put it in quotes"},
      {{"prompt.template=fixed {{text}}"}, "names no column"},
      {{"prompt.template=a {question"}, "unmatched brace"},
      {{"prompt.template=a {question} {answer}"}, "names the output column"},
      {{"prompt.template=a {question}", "prompt.task=b"}, "Add {__task__}"},
      {{"prompt.template=a {question} {__task__}"}, "Set prompt.task"},
      {{"prompt.template=a {question}", "prompt.chat.column=b"}, "cannot be combined with prompt.chat"},
      {{"preprocessing={sample_size: 5, sample_ratio: 0.5}"}, "cannot be combined with sample_ratio"},
      {{"preprocessing.split.probabilities=[0, 1, 0]"}, "no rows to train on"},
      {{"preprocessing.split.type=hash"}, "split.column: is required"},
      {{"preprocessing.stratify=answer"}, "one of the text features"},
      {{"trainer={steps_per_checkpoint: 1, checkpoints_per_epoch: 1}"}, "Keep only one"},
      {{"trainer={effective_batch_size: 8, batch_size: 3}"}, "not a multiple of batch_size"},
      {{"trainer={effective_batch_size: 8, gradient_accumulation_steps: 16}"}, "not a multiple of gradient"},
      {{"trainer={effective_batch_size: 8, max_batch_size: 4}"}, "below effective_batch_size"},
      {{"trainer.validation_field=question"}, "`answer` or `combined`"},
      {{"trainer.optimizer.type=lamb_8bit"}, "`lamb` is not supported"},
      {{"trainer.optimizer={type: sgd, nesterov: true}"}, "with a momentum"},
      {{"model_parameters.rope_scaling.type=linear"}, "a factor above 1"},
      {{"adapter.rank_pattern={'q_proj(': 2}"}, "regular expression"},
      {{"adapter.modules_to_save=[norm]"}, "embed_tokens"},
      {{"generation.num_beams=4"}, "cannot be obeyed"},
      {{"quantization.bits=8", "trainer.precision=fp8"}, "4-bit weights"},
      {{"backend=deepspeed"}, "--backend fsdp"},
      {{"backend.device_map={model.layers.0: 0, lm_head: disk}"}, "placed on `disk`"},
      {{"backend.max_memory={0: 1GiB, cpu: 9GiB}"}, "placed on `cpu`"},
      {{"backend.device_map=[0-3, 5-7]"}, "must start at layer 4"},
  };
  for (const auto& [sets, cause] : cases) CHECK_THAT(error_on("", sets), Contains(cause));
  CHECK_THAT(error_on("trainer.epochs: 3"), Contains("dotted key"));
}

TEST_CASE("conversations need no features, and tokenised rows take any names") {
  CHECK(load("prompt: {chat: {column: turns}}", {"input_features=null", "output_features=null"}).prompt.chat->column ==
        "turns");
  CHECK(load("", {"input_features.0.name=input_ids", "output_features.0.name=input_ids"}).output_feature);
}

TEST_CASE("an unknown key can be made a warning") {
  ConfigSource source = source_of(kSample + "colour: red\n");
  CHECK_THAT(error_from(source), Contains("--allow_unknown_keys"));
  source.allow_unknown_keys = true;
  CHECK_THAT(check_config(source).warnings.at(0), Contains(":5: colour: unknown key"));
}

TEST_CASE("a key that we lack is a note while it changes nothing, and else an error") {
  Config whole = config_with_all_sections();
  for (const Setting& setting : settings_of(whole)) {
    CHECK(std::ranges::count(unsupported_keys(), setting.key, &UnsupportedKey::key) == 0);
  }
  for (const UnsupportedKey& row : unsupported_keys()) {
    const std::string key = row.key.ends_with('*') ? row.key.substr(0, row.key.size() - 1) + "x" : row.key;
    const std::string value = row.harmless == "*"    ? "combined"
                              : row.harmless.empty() ? "[]"
                                                     : split(row.harmless, '|')[0];
    CHECK_THAT(notes_on("", {key + "=" + value}), Contains(key + ": no effect here"));
    if (row.harmless != "*") CHECK_THAT(error_on("", {key + "=7"}), Contains(key + ": `7` cannot be obeyed"));
  }
  CHECK_THAT(notes_on("trainer: {regularization_lambda: 0.0}"), Contains("no effect"));
}

TEST_CASE("hardware rules apply only once the hardware is known") {
  const auto fits = [](const std::string& extra, Hardware hardware) {
    return find_conflicts(load(extra), hardware).empty();
  };
  const Hardware cpu{};
  const Hardware t4{true, 75};
  const Hardware a100{true, 80};
  CHECK(fits("trainer: {precision: fp8}\nquantization: {bits: 4}", cpu));
  CHECK(fits("trainer: {precision: fp8}\nquantization: {bits: 4}", {true, 89}));
  CHECK_FALSE(fits("trainer: {precision: fp8}\nquantization: {bits: 4}", {true, 86}));
  CHECK(fits("trainer: {precision: bfloat16}", a100));
  CHECK_FALSE(fits("trainer: {precision: bfloat16}", t4));
  CHECK_FALSE(fits("quantization: {bnb_4bit_compute_dtype: bfloat16}", t4));
  CHECK_FALSE(fits("", {true, 70}));
  CHECK(fits("backend: {type: pipeline, device_map: [0-1, 2]}", {.ranks = 2}));
  CHECK_FALSE(fits("backend: {type: pipeline, device_map: [0-1, 2]}", {.ranks = 3}));
  for (const std::string backend : {"local", "fsdp", "pipeline"}) {
    CHECK(fits("backend: " + backend + "\nquantization: {bits: 4}", {true, 75, 4}));
  }
  CHECK_THROWS_WITH(check_hardware(load("trainer: {use_gpu: true}"), cpu), Contains("--device cpu"));

  const Config half = load("quantization: {bnb_4bit_compute_dtype: float16}");
  CHECK(resolve_precision(half, cpu) == Precision::Float32);
  CHECK(resolve_precision(half, a100) == Precision::Float16);
  CHECK(resolve_precision(load(""), a100) == Precision::BFloat16);
  CHECK(resolve_precision(load(""), t4) == Precision::Float16);
  CHECK(resolve_precision(load("trainer: {precision: fp8}\nquantization: {bits: 4}"), cpu) == Precision::Fp8);

  const TrainerConfig capped = load("trainer: {memory_limit: 4GiB, memory_fraction: 0.5}").trainer;
  CHECK(resolve_memory_limit(capped, 2LL << 30) == 1LL << 30);
  CHECK(resolve_memory_limit(capped, 80LL << 30) == 4LL << 30);
}

TEST_CASE("broken and oversized YAML is refused") {
  std::string bomb = "a0: &a0 [x, x, x, x]\n";
  for (int i = 1; i < 20; ++i) bomb += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}]\n", i, i - 1);
  CHECK_THAT(error_on(bomb), Contains("too large"));
  CHECK_THAT(error_on("a: &a [*a]"), Contains("alias"));
  CHECK_THAT(error_on("a: " + std::string(1000, '[') + std::string(1000, ']')), Contains("levels deep"));
  CHECK_THAT(error_on(std::string(1 << 20, '#')), Contains("larger than 1.0 MiB"));
  CHECK_THAT(error_on("dataset: \"rows.csv\ntrainer: {epochs: 1}\n"), Contains("not valid YAML"));
  CHECK_THAT(error_on("---\ntrainer: {epochs: 1}\n"), Contains("second YAML document"));
  CHECK_THAT(error_on("trainer:\n  epochs: 1\n\tbatch_size: 2\n"), Contains("Line 7 is indented with a tab"));
  CHECK_THAT(error_on("trainer:\n\tepochs: 1\n"), Contains("Line 6 is indented with a tab"));
  CHECK_THAT(error_on(R"(prompt: {task: "\ud83d\ude00"})"), Contains("no surrogate pairs"));
  CHECK_THAT(error_on("preprocessing: {encoding: latin1//IGNORE}"), Contains("iconv -l"));
  CHECK_THAT(error_on("preprocessing: {encoding: polish}"), Contains("iconv -l"));
  for (const std::string style : {">+", " >+  # kept", ">2+", "&task >+2"}) {
    CHECK_THAT(error_on("prompt:\n  task: " + style + "\n    a\n\n"), Contains(":6: text in the style `>+`"));
  }
  CHECK_THAT(error_on("prompt:\n  task: caf\u00e9 \xff\n"), Contains(":6: byte 0xFF is not UTF-8"));
  CHECK_THAT(error_on("dataset:\u00a0rows.csv\nrandom_seed: 1\n"), Contains("no-break space"));
  CHECK_THAT(error_on("trainer:\n\u00a0 epochs: 1\n"), Contains("no-break space"));
  CHECK_THAT(error_from(source_of("```yaml\n" + kSample + "```\n")), Contains("Remove the ```"));
  CHECK_THAT(error_from(source_of(",")), Contains("not valid YAML"));
  CHECK_THAT(error_from(source_of("")), Contains("must hold keys"));
  CHECK_THAT(error_from({.file = "/"}), Contains("cannot read"));
  CHECK(load("trainer: {<<: [{epochs: 2, batch_size: &n 3}], epochs: *n}").trainer.epochs == 3);
}

TEST_CASE("a damaged config is refused, or loads as something that loads again") {
  const std::string whole = kSample +
                            "backend: {device_map: [0-1, 2], max_memory: {0: 1GiB}}\n"
                            "prompt:\n  template: |\n    a {question}\n"
                            "training:\n  optimizer: &o {params: {betas: [0.5, 0.5]}}\n";
  const std::string letters = "{}[]:,-\n \t\"'&*#|0.e\xC3";
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string text = whole;
    text.replace(random() % text.size(), random() % 3, 1, letters[random() % letters.size()]);
    CAPTURE(text);
    if (error_from(source_of(text)) != "accepted") continue;
    ++accepted;
    const std::string dump = config_to_yaml(check_config(source_of(text)).config);
    REQUIRE(config_to_yaml(check_config(source_of(dump)).config) == dump);
  }
  CHECK(accepted > 0);
}

}  // namespace finetune::testing
