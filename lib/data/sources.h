#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "config/config.h"

namespace finetune {

enum class Part { Training, Validation, Test };

struct Source {
  fs::path path;
  std::string name;           // for messages
  std::optional<Part> given;  // by training_set, validation_set or test_set
  std::optional<Part> named;  // by the name of one shard among others, as in test-00000.parquet
};

// A ConfigError if the config names no data. Worth asking before a download.
void require_data(const Config& config);

// The files that the config names, in order: its folders, globs and hf:// addresses expanded, and downloaded.
std::vector<Source> find_sources(const Config& config);

// Standard input (-) and other pipes can be read only once. This copies them to where this process, and those that it
// starts while it lives, can each read them. A launcher calls it before it starts the ranks.
void spool_pipes(const Config& config);

// "train", "dev", "test" and the like.
std::optional<Part> part_called(std::string_view word);

}  // namespace finetune
