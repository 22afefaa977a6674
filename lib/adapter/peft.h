#pragma once

#include "adapter/layout.h"
#include "base/json.h"
#include "config/config.h"

// Adapters as PEFT describes and stores them.
namespace finetune {

struct PeftAdapter {
  AdapterLayout layout;
  OrderedJson config;               // adapter_config.json
  std::optional<fs::path> weights;  // if it has been trained before

  LoraInit init = LoraInit::Default;
  int64_t loftq_rounds = 1;
  Tensor absorbed;                     // see absorb
  std::optional<double> common_scale;  // every module is saved with this one, and its B makes up for that
  NamedTensors carried;                // a vision tower's, which are saved as they were read

  // Whether its initialisation takes a low-rank part out of the base.
  bool removes() const { return init == LoraInit::Pissa || (init == LoraInit::LoftQ && loftq_rounds > 1); }
  // From now on it is saved at twice the rank, with that part taken off, and so fits the base as it was.
  void absorb(const Tensor& removed);

  // From now on it also trains these tokens' rows of the embedding and the head, after any that it has.
  void train_tokens(const std::vector<int64_t>& ids, const Architecture& model);

  // Each file is written whole or not at all.
  void save(const fs::path& folder, const Tensor& flat) const;
  // Of the weights file that save() writes.
  std::string file_sha256(const Tensor& flat) const;
};

// A target that matches no module is a ConfigError.
PeftAdapter new_adapter(const AdapterConfig& settings, const Architecture& model, ScalarUse scalar);

// One that adapts nothing.
PeftAdapter no_adapter(const Architecture& model);

// Whether modules are scaled otherwise than by the config's lora_alpha and r, which vLLM applies to them all.
bool has_own_scales(const PeftAdapter& adapter);

// An InputError if the adapter's config asks for a way of training that we do not obey. Using it is another matter.
void refuse_other_training(const fs::path& folder);

// One that does not suit the model, or uses a feature that we lack, is an InputError. It gains the scalar head
// that is asked for, if it has none.
PeftAdapter read_adapter(const fs::path& folder, const Architecture& model, ScalarUse scalar);

}  // namespace finetune
