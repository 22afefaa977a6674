#include "data/records.h"

#include "data/encode/encoder.h"
#include "data/lists.h"
#include "data/read/sources.h"

namespace finetune {
namespace {

// The columns' names are known only after a first reading. The config's columns still tell where the header is.
void add_records(const Config& config, const std::vector<Source>& sources, Records& records) {
  Notices notices{/*quiet=*/true};
  std::vector<Table::Column> columns = encoder_columns(config);
  const std::vector<std::string> names = read_sources(sources, columns, notices).table.all_names();
  if (names.size() > Table::kMostNames)
    throw InputError("{}: there are more than {} columns. Remove some.", sources[0].name, Table::kMostNames);
  for (const std::string& name : names) {
    columns.push_back({name});
    if (std::ranges::count(records.columns, name) == 0) records.columns.push_back(name);
  }
  const Table table = read_sources(sources, columns, notices).table;
  for (int64_t row = 0; row < table.size(); ++row) {
    OrderedJson cells = table.record(row);
    OrderedJson& own = records.rows.emplace_back(OrderedJson::object());
    for (const std::string& name : names)
      if (cells.contains(name)) own[name] = std::move(cells[name]);
  }
}

// The config of each of its datasets, or else the config itself.
std::vector<Config> parts_of(const Config& config) {
  std::vector<Config> parts;
  for (size_t index = 0; index < config.datasets.size(); ++index) parts.push_back(config.for_dataset(index));
  if (parts.empty() && !config.data_paths().empty()) parts.push_back(config.without_held_out_sets());
  return parts;
}

}  // namespace

Records read_records(const Config& config) {
  Records records;
  for (const Config& part : parts_of(config)) add_records(part, find_sources(part), records);
  return records;
}

Records records_of(const Config& config, const Examples& examples, std::span<const int64_t> indices) {
  std::map<std::string, std::vector<size_t>, std::less<>> wanted;  // by file: positions in `indices`
  for (size_t i = 0; i < indices.size(); ++i) wanted[std::string(examples.tag(indices[i]).origin.file)].push_back(i);
  Records all;
  std::vector<OrderedJson> chosen(indices.size());
  std::exception_ptr failure;
  const auto search = [&](const Config& part, std::optional<Part> only) {
    try {
      for (Source source : wanted.empty() ? std::vector<Source>() : find_sources(part, only)) {
        const auto file = wanted.find(source.name);
        if (file == wanted.end()) continue;
        source.slice = {};
        all.rows.clear();
        add_records(part, {source}, all);
        for (const size_t i : file->second) chosen[i] = all.rows.at(examples.tag(indices[i]).origin.index);
        wanted.erase(file);
      }
    } catch (const InputError&) {
      failure = std::current_exception();  // the run's other files may be gone by now, which is no fault
    }
  };
  for (const Config& part : parts_of(config)) search(part, {});
  for (const Part given : {Part::Test, Part::Validation}) search(config, given);
  if (!wanted.empty() && failure) std::rethrow_exception(failure);
  if (!wanted.empty()) throw InputError("{}: the file is no longer there. Restore it.", wanted.begin()->first);
  return {all.columns, chosen};
}

}  // namespace finetune
