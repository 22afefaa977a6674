#include "data/read/sources.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/regex.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "data/lists.h"
#include "data/read/readers.h"
#include "hub/hub.h"

namespace finetune {
namespace {

// One of the config's paths.
struct PathSetting : Selection {
  std::string key;
  std::optional<Part> given;
  bool among_others;  // the key has more than one path

  bool is_standard_input() const { return path == "-" || path == "/dev/stdin"; }
  std::string spool_variable() const { return "FINETUNE_SPOOLED_" + sha256(path); }
};

// `dataset` is only the default, so training_set replaces it.
std::vector<PathSetting> settings_of(const Config& config) {
  std::vector<PathSetting> settings;
  const auto add = [&](const char* key, const Paths& paths, std::optional<Part> given) {
    for (const std::string& value : paths) settings.push_back({parse_selection(value), key, given, paths.size() > 1});
  };
  const bool holds_out = !config.validation_set.empty() || !config.test_set.empty();
  add("training_set", config.training_set, Part::Training);
  if (settings.empty()) add("dataset", config.dataset, holds_out ? std::optional(Part::Training) : std::nullopt);
  for (const DatasetConfig& dataset : config.datasets) add("datasets", dataset.path, std::nullopt);
  add("validation_set", config.validation_set, Part::Validation);
  add("test_set", config.test_set, Part::Test);
  return settings;
}

void spool(const PathSetting& setting) {
  const bool is_input = setting.is_standard_input();
  if (is_input && isatty(STDIN_FILENO) != 0)
    throw ConfigError("{} is -, but standard input is a terminal. Pipe the data in, or name a file.", setting.key);
  const Descriptor input(is_input ? dup(STDIN_FILENO) : open(setting.path.c_str(), O_RDONLY | O_CLOEXEC));
  // A file without a name, open until the process ends, so that nothing is left behind however it ends.
  const int copy = memfd_create("dataset", MFD_CLOEXEC);
  if (copy < 0) throw MachineError("{}: cannot keep a copy of the pipe. Save it to a file first.", setting.key);
  const std::string path = fmt::format("/proc/{}/fd/{}", getpid(), copy);
  AppendedFile output(path);
  std::array<char, 1 << 16> block{};
  for (ssize_t size = 0; (size = read(input.get(), block.data(), block.size())) != 0;) {
    if (size < 0 && errno != EINTR) throw InputError("{}: cannot read {}. Name a file.", setting.key, setting.path);
    if (size > 0) output.append({block.data(), static_cast<size_t>(size)});
  }
  setenv(setting.spool_variable().c_str(), path.c_str(), 1);
}

// Excludes a dataset's notes, and the metadata and cache files that the datasets library saves.
bool is_shard(const fs::path& path) {
  constexpr std::array kFormats = {".json", ".jsonl",   ".ndjson", ".csv",   ".tsv",    ".tab",
                                   ".txt",  ".parquet", ".pq",     ".arrow", ".feather"};
  constexpr std::array kOthers = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json",
                                  "state.json",        "readme.txt",         "license.txt"};
  const std::string name = ascii_lower(path.filename().string());
  const bool is_copy = name.starts_with("cache-") && name.ends_with(".arrow");
  return std::ranges::count(kFormats, format_of(path)) > 0 && std::ranges::count(kOthers, name) == 0 && !is_copy;
}

bool is_document(const fs::path& path) {
  const std::string extension = ascii_lower(path.extension().string());
  return extension == ".txt" || extension == ".md" || extension == ".markdown";
}

// A dataset's README does not make its folder one of documents.
bool is_content(const fs::path& path) {
  const std::string stem = ascii_lower(path.stem().string());
  return is_document(path) && stem != "readme" && stem != "license";
}

std::vector<fs::path> files_in(const fs::path& folder, bool documents) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    std::error_code unknown;  // reading such a file will say what is wrong with it
    if (name.starts_with('.') || name.starts_with('_') || name.starts_with("~$")) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory(unknown) || entry->is_symlink(unknown)) {
      files.push_back(entry->path());
    }
  }
  const auto is_data = documents && std::ranges::any_of(files, is_content) ? is_document : is_shard;
  const std::vector<fs::path> others = filtered(files, std::not_fn(is_data));
  std::erase_if(files, std::not_fn(is_data));
  if (error) throw InputError("{}: cannot list: {}. Check its permissions.", folder.string(), error.message());
  if (files.empty()) {
    throw InputError("{}: no {}JSON, CSV, TSV, Parquet or Arrow files here. Name the files, or a glob.",
                     folder.string(), documents ? ".txt, .md, " : "");
  }
  if (!others.empty()) {
    log::note("{}: skipped files that are not data: {}, such as {}.", folder.string(), others.size(),
              std::ranges::min(transformed(others, [](const fs::path& path) { return path.filename().string(); })));
  }
  return files;
}

std::vector<fs::path> files_matching(const std::string& pattern) {
  glob_t found{};
  std::vector<fs::path> files;
  if (glob(pattern.c_str(), GLOB_BRACE | GLOB_TILDE | GLOB_MARK, nullptr, &found) == 0)
    files.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::erase_if(files, [](const fs::path& path) { return !path.has_filename(); });
  if (!files.empty()) return files;
  // The user may have meant a hub id, which is now the end of an absolute path.
  const fs::path path = pattern;
  const std::string id = path.parent_path().filename() / path.filename();
  std::error_code unknown;
  const bool like_id = !fs::exists(path.parent_path(), unknown) && !is_shard(path) && !is_document(path) &&
                       hub::is_repo_id(id) && id.find('/') != std::string::npos;
  throw InputError("{}: no such file. Check the path of the dataset.{}", pattern,
                   like_id ? fmt::format(" For a dataset on the Hugging Face hub, write hf://{}.", id) : "");
}

// A folder is treated like a dataset on the hub: under validation_set, for example, it gives only its validation files.
std::vector<DataFile> files_of(const PathSetting& setting, bool documents = false) {
  const std::string& value = setting.path;
  if (value.starts_with("hf://")) return fetch_dataset(value, setting.given, setting.split);
  if (value.find("://") != std::string::npos) {
    throw ConfigError("Data at {}:// cannot be fetched. Download it and name the file, or use hf://org/name.",
                      value.substr(0, value.find("://")));
  }
  std::error_code error;
  const fs::file_status status = fs::status(value, error);
  const bool alone = fs::is_regular_file(status) || status.type() == fs::file_type::none;
  std::vector<fs::path> paths = {value};
  if (!alone) paths = fs::is_directory(status) ? files_in(value, documents) : files_matching(value);
  // Digits compare as numbers: part-2 comes before part-10.
  std::ranges::sort(paths, [](const fs::path& a, const fs::path& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  // A folder's name can give the split only if the files lie in several folders, or the key lists several folders.
  const bool by_folder = (setting.among_others && fs::is_directory(status)) ||
                         std::ranges::count(paths, paths[0].parent_path(), &fs::path::parent_path) < std::ssize(paths);
  std::vector<DataFile> files = transformed(paths, [&](const fs::path& path) {
    if (documents && is_document(path)) return DataFile{path};
    return by_folder ? with_named_part(path) : DataFile{path, part_in(path.filename().string())};
  });
  if (!setting.split.empty()) {
    keep_split(files, setting.split, value);
  } else if (fs::is_directory(status) && setting.given) {
    keep_part(files, *setting.given, value);
  }
  return files;
}

void read_source(const Source& source, Table& table, Notices& notices) {
  if (!source.document) return read_rows_from(source.path, source.name, table, notices, source.encoding);
  const std::string text = decode_text(read_file(source.path), source.name, source.encoding);
  table.begin_file(source.name, "line");
  table.add_row(table.declare(std::vector<std::string>{"text"}, 1), std::array{Cell{Cell::Kind::Text, text}}, 1);
}

// The range of rows in the slice of `first`, without its end. Counting the rows takes an extra reading of the files.
std::pair<int64_t, int64_t> rows_to_keep(const std::vector<Source>& sources, const Source& first, const Table& table) {
  if (first.slice.text.empty()) return {0, INT64_MAX};
  int64_t rows = 0;
  for (const Source& source : sources) {
    if (source.entry != first.entry) continue;
    Table own(table.columns());
    Notices quiet(true);
    read_source(source, own, quiet);
    rows += own.size();
  }
  // Percentages round to the nearest row, and halves to the even side, as in the datasets library.
  const auto place = [&](Slice::End end) {
    const int64_t row = end.percent ? std::llrint(static_cast<double>(end.value * rows) / 100) : end.value;
    return std::clamp<int64_t>(row < 0 ? rows + row : row, 0, rows);
  };
  const std::pair range(place(first.slice.start), place(first.slice.end));
  if (range.first >= range.second)
    throw InputError("{}: {} leaves none of the {} rows. Widen the range.", first.name, first.slice.text, rows);
  return range;
}

}  // namespace

Selection parse_selection(const std::string& value) {
  const size_t mark = value.rfind('#');
  std::error_code unknown;
  if (mark == std::string::npos || fs::exists(value, unknown)) return {value};
  const std::string part = value.substr(mark + 1);
  const size_t bracket = std::min(part.find('['), part.size());
  Selection selection{value.substr(0, mark), part.substr(0, bracket), {part.substr(bracket)}};
  static const Regex kSplit(R"(\w*)");
  static const Regex kSlice(R"((?:\[(?:-?\d{1,9}%?)?:(?:-?\d{1,9}%?)?\])?)");
  if (!kSplit.matches_whole(selection.split)) return {value};  // a glob, or a file that is missing
  Slice& slice = selection.slice;
  if (!kSlice.matches_whole(slice.text)) {
    if (!slice.text.ends_with(']')) return {value};
    throw ConfigError("{}: {} is no range of rows. Write it like [:1000], [10%:] or [-50:].", value, slice.text);
  }
  if (slice.text.empty()) return selection;
  const auto read = [](const std::string& text, Slice::End& end) {
    if (!text.empty()) end = {std::stoll(text), text.ends_with('%')};
  };
  const size_t colon = slice.text.find(':');
  read(slice.text.substr(1, colon - 1), slice.start);
  read(slice.text.substr(colon + 1, slice.text.size() - colon - 2), slice.end);
  return selection;
}

bool have_named_splits(const std::vector<Source>& sources) {
  const int64_t held_out = std::ranges::count_if(
      sources, [](const Source& source) { return source.named.value_or(Part::Training) != Part::Training; });
  return held_out > 0 && held_out < std::ssize(sources);
}

SourceRows read_sources(const std::vector<Source>& sources, const std::vector<Table::Column>& columns,
                        Notices& notices) {
  Table table(columns);
  std::vector<int64_t> ends;
  for (const Source& source : sources) {
    if (ends.empty() || sources[ends.size() - 1].entry != source.entry) {
      const auto [begin, end] = rows_to_keep(sources, source, table);
      table.keep_only(begin, end);
    }
    const int64_t start = table.size();
    read_source(source, table, notices);
    if (table.size() == start && sources.size() > 1 && source.slice.text.empty())
      notices.warn("{}: there are no rows in the file.", source.name);
    ends.push_back(table.size());
  }
  return {std::move(table), sources, ends};
}

void require_data(const Config& config) {
  if (!config.dataset.empty() || !config.training_set.empty() || !config.datasets.empty()) return;
  throw ConfigError(
      "There is no data to train on. Pass --dataset FILE, or --training_set FILE, or add `dataset: FILE` to the "
      "config.");
}

std::vector<fs::path> download_data(const Config& config) {
  std::vector<fs::path> paths;
  for (const PathSetting& setting : settings_of(config)) {
    if (setting.path.starts_with("hf://")) extend(paths, transformed(files_of(setting), &DataFile::path));
  }
  return paths;
}

void spool_pipes(const Config& config) {
  const std::vector<PathSetting> settings = settings_of(config);
  if (std::ranges::count_if(settings, &PathSetting::is_standard_input) > 1)
    throw ConfigError("Only one set of data can come from standard input (-). Name files for the others.");
  for (const PathSetting& setting : settings) {
    std::error_code error;
    const bool is_pipe = setting.is_standard_input() || fs::is_fifo(setting.path, error);
    if (is_pipe && !environment(setting.spool_variable().c_str())) spool(setting);
  }
}

std::vector<Source> find_sources(const Config& config, std::optional<Part> only) {
  if (!only) require_data(config);
  spool_pipes(config);
  const std::optional<std::string>& encoding = config.preprocessing.encoding;
  std::vector<Source> sources;
  for (const PathSetting& setting : settings_of(config)) {
    if (only && setting.given != only) continue;
    const size_t entry = sources.size();
    if (const auto copy = environment(setting.spool_variable().c_str())) {
      sources.push_back({*copy, setting.is_standard_input() ? "standard input" : setting.path, setting.given,
                         std::nullopt, false, encoding, entry, setting.slice});
      continue;
    }
    const bool documents = config.prompt.document_column.has_value();
    const std::vector<DataFile> files = files_of(setting, documents);
    const bool by_name =
        setting.split.empty() &&
        (files.size() > 1 || (setting.among_others && config.preprocessing.split.type == SplitType::Auto));
    for (const auto& [path, part, split] : files) {
      sources.push_back({path, path.string(), setting.given, by_name ? part : std::nullopt,
                         documents && is_document(path), encoding, entry, setting.slice});
    }
  }
  return sources;
}

}  // namespace finetune
