#pragma once

#include "adapter/merged_model.h"
#include "run/trained_run.h"

namespace finetune {

struct ExportRequest {
  ExportFormat format = ExportFormat::Merged;
  fs::path output;
  // If `type` or `into` is unset, the export takes the first choice that keeps the adapter's change.
  std::optional<StoredType> type;
  std::optional<MergeInto> into;
  Variant variant = Variant::Tuned;
  bool overwrite = false;
  std::optional<std::string> llama_type;  // such as Q4_K_M, which llama-quantize makes from `type`

  bool is_adapter() const {
    return format == ExportFormat::GgufAdapter || format == ExportFormat::VllmAdapter ||
           format == ExportFormat::TextAdapter;
  }
  bool is_gguf() const { return format == ExportFormat::Gguf || format == ExportFormat::GgufAdapter; }
};

struct ExportResult {
  StoredType type;
  MergeInto into;
  std::optional<double> kept;         // the share of the adapter's change, if the adapter changes any weight
  std::optional<fs::path> projector;  // llama.cpp's file for the vision tower, if one was written
};

// Refuses choices that do not go together, or that need a missing program. The base need not have been fetched.
void check_request(const TrainedRun& run, const ExportRequest& request);

// Runs on the CPU, one tensor at a time. The output appears whole or not at all. An export that would lose the
// adapter's change to rounding is a ConfigError, unless the request names the type.
ExportResult export_run(const TrainedRun& run, const ExportRequest& request);

const char* name_of(StoredType type);

// For Ludwig's merge_adapter_into_base_model: replaces the run's model_weights folder.
void merge_in_place(const TrainedRun& run);

}  // namespace finetune
