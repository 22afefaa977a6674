#pragma once

#include "config/config.h"
#include "data/notices.h"
#include "data/read/table.h"
#include "hub/hub.h"

// From the config's paths to files, and from those files to one table.
namespace finetune {

// Python's slice, with ends that may be percentages.
struct Slice {
  struct End {
    int64_t value;
    bool percent;
  };

  std::string text;  // as written; empty for all rows
  End start{0, false};
  End end{100, true};
};

// PATH#SPLIT[START:END], which names a part of a dataset in the notation of the datasets library.
struct Selection {
  std::string path;
  std::string split;  // empty: any
  Slice slice;
};

// The name of a file or folder that exists is taken whole, even if it has a #.
Selection parse_selection(const std::string& value);

// One data file.
struct Source {
  fs::path path;
  std::string name;                     // for messages
  std::optional<Part> given;            // its split, if it is under training_set, validation_set or test_set
  std::optional<Part> named;            // its split by its name among other files, as in test-00000.parquet
  bool document = false;                // the whole file is one row, in the column `text`
  std::optional<std::string> encoding;  // preprocessing.encoding
  size_t entry = 0;                     // equal for the files of one path in the config
  Slice slice;                          // applies to the rows of those files together
};

struct SourceRows {
  Table table;
  std::vector<Source> sources;
  std::vector<int64_t> ends;  // where each source's rows end in the table
};

// A ConfigError if the config names no data. Call it before a long download.
void require_data(const Config& config);
// The files that the config names, in order, with folders and globs listed and hf:// addresses downloaded.
// With `only`, just the files that are given for that split.
std::vector<Source> find_sources(const Config& config, std::optional<Part> only = {});
// Whether some of the files are named for validation or test, and others are not.
bool have_named_splits(const std::vector<Source>& sources);
SourceRows read_sources(const std::vector<Source>& sources, const std::vector<Table::Column>& columns,
                        Notices& notices);

// Downloads the data that is on the hub, and gives its files.
std::vector<fs::path> download_data(const Config& config);
// Standard input (-) and other pipes can be read only once. Copies them to files that this process and its children can
// each read. A launcher calls this before it starts the ranks.
void spool_pipes(const Config& config);

}  // namespace finetune
