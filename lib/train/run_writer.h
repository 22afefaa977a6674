#pragma once

#include "data/encode/prompts.h"
#include "run/run_directory.h"
#include "train/job.h"

namespace finetune {

struct RankSummary {
  std::string device;
  int64_t weight_bytes = 0;
  int64_t peak_memory = 0;
  std::string adapter_sha256;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(RankSummary, device, weight_bytes, peak_memory, adapter_sha256)
};

// Writes a run's files, other than its metrics and checkpoints. Only rank 0 has a RunWriter.
class RunWriter {
 public:
  // Reads the chat template now, so that a later edit of the file cannot reach the run.
  RunWriter(const RunDirectory& directory, const Job& job, const Plan& plan, int64_t resumed_from);

  const RunDirectory& directory() const { return directory_; }

  // Writes description.json, the config, the hashes of the training rows, and any reference adapter.
  void write_description(const std::vector<std::string>& command, const TrainingState& state,
                         const Tensor& reference) const;
  // Writes the base with the run's changes, unless that folder exists already.
  void write_changed_base(const WeightFiles& files, at::Device device, const Tensor& removed) const;
  // The first call also puts the tokenizer, the prompt format and the generation settings beside the adapter.
  void write_adapter(const Tensor& values);
  // Writes Ludwig's training_statistics.json.
  void write_statistics(const TrainingState& state) const;
  // Writes summary.json, the model card and the report, logs the main figures, and returns the summary.
  OrderedJson write_summary(const TrainingState& state, const char* status,
                            const std::vector<RankSummary>& ranks) const;

 private:
  const RunDirectory& directory_;
  const Job& job_;
  const Plan& plan_;
  int64_t resumed_from_;
  const Config& config_;  // with the chat settings that the data implied
  Prompter prompter_;
  bool tokenizer_due_;
  std::optional<std::string> chat_template_;     // the template that rendered the rows
  std::optional<std::string> shipped_template_;  // wrapped in the run's prompt format
};

}  // namespace finetune
