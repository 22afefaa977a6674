#pragma once

#include "base/json.h"

namespace finetune {

// An event file for TensorBoard, which mirrors metrics.jsonl.
class TensorBoardLog {
 public:
  // Starts with the events so far. Older files in the folder go, as they may hold updates that a resumed run repeats.
  TensorBoardLog(const fs::path& folder, const std::vector<Json>& events);

  void add(const Json& event);

 private:
  AppendedFile file_;
};

}  // namespace finetune
