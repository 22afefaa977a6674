#pragma once

#include "adapter/merged_weights.h"
#include "run/trained_run.h"

namespace finetune {

struct ExportRequest {
  ExportFormat format = ExportFormat::Merged;
  fs::path output;
  // Where these two are left open, the first choice that keeps the adapter's change is taken.
  std::optional<StoredType> type;
  std::optional<MergeInto> into;
  Variant variant = Variant::Tuned;
  bool overwrite = false;
  std::optional<std::string> llama_type;  // such as Q4_K_M, which llama-quantize makes from `type`

  bool is_gguf() const { return format == ExportFormat::Gguf || format == ExportFormat::GgufAdapter; }
};

struct ExportResult {
  StoredType type;
  MergeInto into;
  std::optional<double> kept;  // the share of the adapter's change, if there is any
};

// On the CPU, one tensor at a time. The output appears whole or not at all. One that would lose the adapter's change is
// a ConfigError, unless the request names the type that loses it.
ExportResult export_run(const TrainedRun& run, const ExportRequest& request);

const char* name_of(StoredType type);

// For Ludwig's merge_adapter_into_base_model: replaces the run's model_weights folder.
void merge_in_place(const TrainedRun& run);

}  // namespace finetune
