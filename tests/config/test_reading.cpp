#include "base/json.h"
#include "config/kinds.h"
#include "sample.h"
#include "support/scratch.h"

namespace finetune::testing {

TEST_CASE("defaults are Ludwig's") {
  const Config config = load("");
  CHECK(config.random_seed == 42);
  CHECK(config.input_feature->column == "question");
  CHECK(config.input_feature->missing_value_strategy == MissingValues::DropRow);
  CHECK(config.output_feature->missing_value_strategy == MissingValues::DropRow);
  CHECK(config.preprocessing.split.probabilities == std::array{0.7, 0.1, 0.2});
  CHECK(config.adapter.r == 8);
  CHECK(config.adapter.dropout == 0.05);
  CHECK(config.trainer.learning_rate == 0.001);
  CHECK(config.trainer.epochs == 100);
  CHECK(config.trainer.batch_size == 1);
  CHECK(config.trainer.early_stop == 5);
  CHECK(config.trainer.gradient_clipping.clipglobalnorm == 0.5);
  CHECK_FALSE(config.quantization);
  CHECK(load("quantization: {}").quantization->double_quant);
  CHECK(load("", {"adapter.r=20"}).adapter.alpha == 40);
}

TEST_CASE("risky defaults are noted only when they apply unasked") {
  CHECK_THAT(notes_on(""), Contains("0.001") && Contains("100") && Contains("30%"));
  CHECK(notes_on("trainer: {learning_rate: 0.001, train_steps: 9}\ntraining_set: rows.csv").empty());
  CHECK_THAT(notes_on("test_set: t.csv\npreprocessing: {split_probabilities: [1, 0, 0]}"), Contains("sets are given"));
}

TEST_CASE("scalars are read by what the setting takes") {
  for (const std::string rate : {"1e-4", "1.e-4", "1.0E-04", ".0001", "+0.0001", "'1e-4'", "auto"}) {
    CHECK(load("trainer: {learning_rate: " + rate + "}").trainer.learning_rate == 1e-4);
  }
  CHECK(load("trainer: {train_steps: 10_000}").trainer.train_steps == 10000);
  CHECK(load("quantization: {bits: 4.0}").quantization->bits == 4);
  CHECK_FALSE(load("trainer: {train_steps: None}").trainer.train_steps);
  CHECK(load("trainer: {use_gpu: Yes}").trainer.use_gpu == true);
  CHECK(load("trainer: {memory_limit: 1.5 GiB}").trainer.memory_limit == 3LL << 29);
  CHECK(load("trainer: {memory_limit: 2GB}").trainer.memory_limit == 2'000'000'000);
  CHECK(load("", {"output_features[0].name=007"}).output_feature->column == "007");
  for (const std::string bad : {"learning_rate: .nan", "learning_rate: nan", "learning_rate: '0,1'", "epochs: 1.5",
                                "epochs: 1e30", "epochs: 0", "epochs: null", "epochs: [1]", "epochs: true",
                                "memory_limit: 15", "memory_limit: 1XB", "memory_limit: GiB", "use_gpu: 2"}) {
    CHECK_THAT(error_on("trainer: {" + bad + "}"), Contains(":5: trainer." + split(bad, ':')[0]));
  }
}

TEST_CASE("overrides apply in order and null removes") {
  CHECK(load("trainer: {epochs: 2}", {"trainer.epochs=3", "trainer.epochs=4"}).trainer.epochs == 4);
  CHECK(load("trainer: {epochs: 2}", {"trainer.epochs=null"}).trainer.epochs == 100);
  CHECK_FALSE(load("quantization: {bits: 4}", {"quantization=null"}).quantization);
  CHECK(load("", {"adapter.target_modules=[a, b]"}).adapter.target_modules == std::vector<std::string>{"a", "b"});
  CHECK(load("backend: ray", {"backend.type=fsdp"}).backend.type == BackendType::Fsdp);
  CHECK_THAT(error_on("", {"trainer.epocs=1"}), Contains("--set: trainer.epocs") && Contains("`epochs`"));
  CHECK_THAT(error_on("", {"base_model.name=x"}), Contains("cannot be set"));
  CHECK_THAT(error_on("", {"trainer..epochs=1"}), Contains("is not a key"));
  CHECK_THAT(error_on("", {"prompt.template=### {question}"}), Contains("comment"));
}

TEST_CASE("Ludwig's older forms are obeyed") {
  const std::string old_trainer =
      "training: {decay: true, decay_steps: 7, learning_rate_warmup_epochs: 2, "
      "eval_batch_size: 0, optimizer: {type: paged_adamw_8bit, params: {eps: 0.5}}}";
  const TrainerConfig trainer = load(old_trainer).trainer;
  CHECK(trainer.learning_rate_scheduler.decay == Decay::Exponential);
  CHECK(trainer.learning_rate_scheduler.decay_steps == 7);
  CHECK(trainer.learning_rate_scheduler.warmup_evaluations == 2);
  CHECK_FALSE(trainer.eval_batch_size);
  CHECK(trainer.optimizer.type == OptimizerType::AdamW);
  CHECK(trainer.optimizer.eps == 0.5);
  CHECK_THAT(notes_on(old_trainer), Contains("`paged_adamw_8bit` runs as `adamw`"));
  CHECK_THAT(error_on("trainer: {optimizer: {eps: 0.1, params: {eps: 0.2}}}"), Contains("means the same as"));
  CHECK(load("", {"base_model=llama-2-13b-chat"}).base_model == "meta-llama/Llama-2-13b-chat-hf");

  const SplitConfig split =
      load("preprocessing: {split_probabilities: [1, 0, 0], stratify: topic}").preprocessing.split;
  CHECK((split.type == SplitType::Stratify && split.column == "topic" && split.probabilities[0] == 1));
  CHECK(load("preprocessing: {force_split: true}").preprocessing.split.type == SplitType::Random);
}

TEST_CASE("a flag's ready value is not read as YAML, and messages name the flag") {
  const auto with = [](const char* key, const Node& value) {
    return ConfigSource{.text = kSample + "dataset: /a.csv\n", .overrides = {{key, value, "--flag"}}};
  };
  CHECK(check_config(with("dataset", Node::scalar("/a: #b"))).config.dataset == Paths{"/a: #b"});
  CHECK(check_config(with("dataset", kinds::to_node(Paths{"/b", "/c"}))).config.dataset == Paths{"/b", "/c"});
  CHECK(check_config(with("dataset", Node())).config.dataset.empty());
  CHECK_FALSE(with("dataset", Node()).sets({"dataset"}));
  CHECK_THAT(error_from(with("generation", kinds::to_node({{"top_k", -1}}))),
             Contains("--flag: generation.top_k: must be"));
}

TEST_CASE("a flag overrides a key in either form") {
  const auto share = [](const std::string& set) {
    return load("preprocessing: {split_probabilities: [1, 0, 0]}", {set}).preprocessing.split.probabilities[0];
  };
  CHECK(share("preprocessing.split.probabilities=[0.5, 0.5, 0]") == 0.5);
  CHECK(share("preprocessing.split_probabilities=[0.5, 0.5, 0]") == 0.5);
  CHECK(share("preprocessing.split_probabilities=null") == 0.7);
  CHECK(share("preprocessing.split=null") == 0.7);
  CHECK(load("trainer: {optimizer: {eps: 0.1}}", {"trainer.optimizer.params.eps=0.2"}).trainer.optimizer.eps == 0.2);
}

TEST_CASE("null in a file turns clipping off") {
  CHECK_FALSE(load("trainer: {gradient_clipping: null}").trainer.gradient_clipping.clipglobalnorm);
  CHECK_FALSE(load("", {"trainer.gradient_clipping={clipglobalnorm: null}"}).trainer.gradient_clipping.clipglobalnorm);
  CHECK_THAT(notes_on("", {"trainer.gradient_clipping=null"}), Contains("the default clips"));
}

TEST_CASE("defaults.text reaches the input only, whose own keys win") {
  const std::string defaults = "defaults: {text: {preprocessing: {max_sequence_length: 9, lowercase: true}}}";
  const Config config = load(defaults, {"input_features.0.preprocessing.lowercase=false"});
  CHECK(config.input_feature->max_sequence_length == 9);
  CHECK_FALSE(config.input_feature->lowercase);
  CHECK_FALSE(config.output_feature->max_sequence_length);
  CHECK(load(defaults, {"input_features.0.preprocessing.sequence_length=5"}).input_feature->max_sequence_length == 5);
  CHECK_THAT(error_on("defaults: {text: {preprocesing: {}}}"), Contains("Did you mean `preprocessing`"));
}

TEST_CASE("devices are named by number, by cuda:N or by position") {
  const std::vector<std::array<int64_t, 2>> halves = {{0, 15}, {16, 31}};
  for (const std::string map : {"{1: 16-31, 0: 0-15}", "{'cuda:0': [0, 15], 'cuda:1': [16, 31]}", "[0-15, 16-31]"}) {
    CHECK(load("backend: {type: pipeline, device_map: " + map + "}").backend.device_map == halves);
  }
  CHECK(load("backend: {max_memory: {1: 1GiB}}").backend.max_memory ==
        std::vector<std::optional<int64_t>>{std::nullopt, 1 << 30});
}

TEST_CASE("Ludwig's saved config is read without its vocabulary") {
  Json encoder = {{"type", "passthrough"}};
  for (int id = 0; id < 32000; ++id) {
    encoder["vocab"].push_back(fmt::format("word{}", id));
    encoder["str2freq"][fmt::format("word{}", id)] = 1;
  }
  Json saved = Json::parse(R"({"base_model": "owner/model", "adapter": {"type": "lora", "r": 4},
    "input_features": [{"name": "vocab", "type": "text"}], "output_features": [{"name": "answer", "type": "text"}]})");
  saved["input_features"][0]["encoder"] = encoder;
  const std::string text = saved.dump(4);
  REQUIRE(text.size() > 2'000'000);
  CHECK(check_config(source_of(text)).config.adapter.r == 4);
}

TEST_CASE("data is found beside the config, and a model here first") {
  const Scratch scratch;
  const fs::path folder = fs::canonical(scratch.path());
  for (const char* name : {"work/both", "conf/both", "conf/beside"}) make_directories(folder / name);
  const fs::path file = scratch.write("conf/c.yaml", kSample + "dataset: ../rows.csv\ntest_set: hf://a/b\n");
  const fs::path before = fs::current_path();
  fs::current_path(folder / "work");
  const Config config =
      check_config({.file = "../conf/c.yaml", .overrides = {{"validation_set", "v.csv", "--set"}}}).config;
  const auto model = [&](const std::string& name) {
    scratch.write("conf/c.yaml", "base_model: " + name + kSample.substr(kSample.find('\n')));
    return check_config({.file = file}).config.base_model;
  };
  CHECK(config.dataset == Paths{folder / "rows.csv"});
  CHECK(config.validation_set == Paths{folder / "work/v.csv"});
  CHECK(config.test_set == Paths{"hf://a/b"});
  CHECK(model("both") == folder / "work/both");
  CHECK(model("beside/") == folder / "conf/beside");
  CHECK(model("owner/name") == "owner/name");
  fs::current_path(before);
}

}  // namespace finetune::testing
