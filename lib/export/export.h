#pragma once

#include "adapter/merged_weights.h"
#include "run/trained_run.h"

namespace finetune {

struct ExportRequest {
  ExportFormat format = ExportFormat::Merged;
  fs::path output;
  std::optional<StoredType> type;  // by default the base's own; for GGUF, float16
  bool into_original = false;      // else into the base as training held it
  Variant variant = Variant::Tuned;
  bool overwrite = false;
  std::optional<std::string> llama_type;  // such as Q4_K_M, which llama-quantize makes from `type`
};

// On the CPU, one tensor at a time. The output appears whole or not at all. Gives its path, which is another
// than was asked for if llama-quantize is needed and is not installed.
fs::path export_run(const TrainedRun& run, const ExportRequest& request);

// For Ludwig's merge_adapter_into_base_model: replaces the run's model_weights folder.
void merge_in_place(const TrainedRun& run);

}  // namespace finetune
