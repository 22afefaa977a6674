#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "config/config.h"
#include "data/notices.h"
#include "data/read/selection.h"
#include "data/read/table.h"
#include "hub/splits.h"

namespace finetune {

struct Source {
  fs::path path;
  std::string name;                     // for messages
  std::optional<Part> given;            // by training_set, validation_set or test_set
  std::optional<Part> named;            // by the name of one file among others, as in test-00000.parquet
  bool document = false;                // the whole file is one row, in the column `text`
  std::optional<std::string> encoding;  // preprocessing.encoding
  size_t entry = 0;                     // which of the config's paths it is from
  Slice slice;                          // of the rows of all that path's files
};

// Whether some of the files are named to be held out, and others are not.
bool have_named_splits(const std::vector<Source>& sources);

// Gives where each source's rows end in the table.
std::vector<int64_t> read_sources(const std::vector<Source>& sources, Table& table, Notices& notices);

// A ConfigError if the config names no data. Worth asking before a download.
void require_data(const Config& config);

// The files that the config names, in order: its folders, globs and hf:// addresses expanded, and downloaded.
// With `only`, just those that are given for that set.
std::vector<Source> find_sources(const Config& config, std::optional<Part> only = {});

// Downloads the data that is on the hub, and gives its files.
std::vector<fs::path> download_data(const Config& config);

// Standard input (-) and other pipes can be read only once. This copies them to where this process, and those that it
// starts while it lives, can each read them. A launcher calls it before it starts the ranks.
void spool_pipes(const Config& config);

}  // namespace finetune
