#pragma once

#include <set>

#include "adapter/layout.h"
#include "base/json.h"
#include "config/config.h"

// Adapters as PEFT describes and stores them.
namespace finetune {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

struct PeftAdapter {
  AdapterLayout layout;
  OrderedJson config;               // adapter_config.json
  std::optional<fs::path> weights;  // of an adapter that has been trained before

  LoraInit init = LoraInit::Default;
  int64_t loftq_rounds = 1;
  Tensor absorbed;                     // see absorb
  std::optional<double> common_scale;  // every module is saved with this scale, and its B makes up the difference
  NamedTensors carried;                // a vision tower's tensors, saved as they were read

  // Whether the initialisation takes a low-rank part out of the base.
  bool removes() const { return init == LoraInit::Pissa || (init == LoraInit::LoftQ && loftq_rounds > 1); }
  // From now on, save() writes the adapter minus the removed part, at twice the rank, which fits the original base.
  void absorb(const Tensor& removed);

  // Whether PEFT would make other features of a picture with `carried` than without. We never apply those tensors.
  bool changes_tower() const;
  // For a command that reads pictures. If changes_tower(), throws an InputError.
  void check_for_pictures() const;

  // Adds these tokens' rows of the embedding and the head to what the adapter trains.
  void train_tokens(const std::vector<int64_t>& ids, const Architecture& model);

  // Each file is written whole or not at all.
  void save(const fs::path& folder, const Tensor& flat) const;
  // The hash of the weights file that save() writes.
  std::string file_sha256(const Tensor& flat) const;
};

// A target that matches nothing is a ConfigError.
PeftAdapter new_adapter(const AdapterConfig& given, const Architecture& model, ScalarUse scalar);

// An adapter that adapts nothing.
PeftAdapter no_adapter(const Architecture& model);

// Whether any module's scale differs from the config's lora_alpha and r, which vLLM applies to all modules.
bool has_own_scales(const PeftAdapter& adapter);

// An adapter that does not suit the model, or uses a feature that we lack, is an InputError. If `scalar` asks for a
// scalar head that the file lacks, the adapter gains one. This function and the next are in peft_reader.cpp.
PeftAdapter read_adapter(const fs::path& folder, const Architecture& model, ScalarUse scalar);
// Throws an InputError if the config asks for a way of training that we lack. Inference may still use the adapter.
void refuse_other_training(const fs::path& folder);

double lora_scale(double alpha, int64_t lora_rank, bool rslora);
// A module's value in rank_pattern or alpha_pattern. The first pattern that matches the end of the path, from a dot on,
// gives the value and is added to `used`.
double by_pattern(const ModulePatterns& patterns, const std::string& path, double fallback,
                  std::set<std::string>* used = nullptr);
// Makes `config` as PEFT writes it for AutoModelForSequenceClassification.
void describe_as_reward_model(OrderedJson& config);

}  // namespace finetune
