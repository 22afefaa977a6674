#pragma once

#include "run/state.h"
#include "weights/safetensors.h"

namespace finetune {

struct Checkpoint {
  TrainingState state;
  SafetensorsFile file;

  // Its tensors are PEFT's, under prefixes such as these.
  static constexpr const char* kAdapter = "adapter/";
  static constexpr const char* kRemoved = "removed_from_base/";
};

// One that is damaged is an InputError.
Checkpoint open_checkpoint(const fs::path& path);

// A run's checkpoints: one safetensors file each, with the state, a format version and a checksum in its metadata.
class Checkpoints {
 public:
  static constexpr int kVersion = TrainingState::kVersion;

  explicit Checkpoints(fs::path folder) : folder_(std::move(folder)) {}

  // Whole or not at all. Then removes all but the last two and the best.
  void save(const TrainingState& state, const NamedTensors& tensors) const;

  // The newest that is whole. A damaged one is set aside, with a warning.
  std::optional<Checkpoint> latest() const;

 private:
  std::map<int64_t, fs::path> by_update() const;

  fs::path folder_;
};

}  // namespace finetune
