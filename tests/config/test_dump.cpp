#include "sample.h"
#include "support/scratch.h"

namespace finetune::testing {

TEST_CASE("the resolved config loads again, as YAML and as JSON") {
  const Config config = load(R"(
dataset: rows.csv
prompt: {template: " \"a\": {question}\t\\ #\r\n\e\x7f\u00a0\u2028\U0001F600 ", task: null}
quantization: {bnb_4bit_quant_type: fp4, bnb_4bit_compute_dtype: float16}
backend: {type: pipeline, device_map: [0-1, 2], max_memory: {1: 1.5GB}}
preprocessing: {split: {type: hash, column: 'null'}}
trainer: {learning_rate: 0.1234567890123456, batch_size: auto, memory_limit: 15GiB, recompute: none,
          gradient_clipping: null, learning_rate_scheduler: {decay: cosine}}
)",
                             {"input_features.0.name='no'", "input_features.0.preprocessing.fill_value=''"});
  const OrderedJson json = config_to_json(config);
  CHECK(json["prompt"]["template"] == " \"a\": {question}\t\\ #\r\n\x1b\x7f\u00a0\u2028\U0001F600 ");
  for (const std::string& text : {config_to_yaml(config), dump_json(json), json.dump(1, '\t')}) {
    CHECK(dump_json(config_to_json(check_config(source_of(text)).config)) == dump_json(json));
  }
}

TEST_CASE("a setting that a stored run has never heard of had its default") {
  const Config config = load("quantization: {bits: 4}");
  Json before = Json::parse(dump_json(result_settings(config)));
  for (const char* key : {"adapter.use_dora", "trainer.optimizer.eps", "quantization.bnb_4bit_quant_type"}) {
    REQUIRE(before.erase(key) == 1);
  }
  before["trainer.no_longer_a_setting"] = 3;
  CHECK(changed_settings(before, config).empty());
  CHECK(join(changed_settings(before, load("quantization: {bits: 4}", {"adapter.use_dora=true"}))) ==
        "adapter.use_dora: was false, is now true");
}

TEST_CASE("a resumed run is told which settings changed its result") {
  const Json before = Json::parse(dump_json(result_settings(load("quantization: {bits: 4}"))));
  const auto changes = [&](const std::vector<std::string>& sets) {
    return join(changed_settings(before, load("quantization: {bits: 4}", sets)), "\n");
  };
  CHECK(changes({"trainer={epochs: 200, train_steps: 9, precision: fp8, recompute: full, memory_limit: 1GiB}",
                 "trainer.pass_tokens=64", "trainer.share_prefix=false", "backend=fsdp", "dataset=moved.csv",
                 "base_model=moved", "generation.top_k=1"})
            .empty());
  CHECK(changes({"adapter.dropout=0", "random_seed=1"}) ==
        "adapter.dropout: was 0.05, is now 0.0\nrandom_seed: was 42, is now 1");
  CHECK_THAT(changes({"quantization=null"}), Contains("quantization.bits: was 4, is now null"));
}

TEST_CASE("the shipped configs load without a note") {
  for (const char* name : {"qlora.yaml", "lora.yaml", "dpo.yaml", "reward.yaml", "classifier.yaml", "documents.yaml",
                           "mixture.yaml", "grpo.yaml", "ppo.yaml"}) {
    const CheckedConfig checked = check_config({.file = source_directory() / "configs" / name});
    CHECK(checked.config.trainer.effective_batch_size);
    CHECK(checked.notes.empty());
  }
}

}  // namespace finetune::testing
