#include "data/dataset.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"
#include "base/json.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "data/cache.h"
#include "data/encode/encoder.h"
#include "data/read/sources.h"
#include "data/split/order.h"
#include "data/split/split.h"
#include "text/new_tokens.h"

namespace finetune {
namespace {

using Sources = std::vector<Source>;

struct Data {
  Table table;
  std::vector<int64_t> ends;  // of each source's rows
};

Data read_columns(const std::vector<Table::Column>& columns, const Sources& sources, Notices& notices) {
  Data data{Table(columns)};
  for (const Source& source : sources) {
    const int64_t start = data.table.size();
    read_source(source, data.table, notices);
    if (data.table.size() == start && sources.size() > 1) notices.warn("{}: there are no rows in it.", source.name);
    if (source.selected)
      notices.correct("every path that is given is read, and of a dataset only the split that is asked for");
    data.ends.push_back(data.table.size());
  }
  return data;
}

// A reward command gets all of a row's columns, whose names show in a first reading.
Data read_data(const Config& config, const Sources& sources, Notices& notices) {
  std::vector<Table::Column> columns = encoder_columns(config);
  const SplitConfig& split = config.preprocessing.split;
  if (split.type != SplitType::Random) columns.push_back({split.column});
  Data data = read_columns(columns, sources, notices);
  if (!config.trainer.samples_answers() || data.table.unread().empty()) return data;
  for (const auto& [name, tally] : data.table.unread()) columns.push_back({name});
  return read_columns(columns, sources, notices);
}

// After the encoder has checked the columns, whose absence explains more.
void require_rows(const Data& data, const Sources& sources) {
  if (data.table.size() == 0) throw InputError("{}: there are no rows in it. Check the file.", sources[0].name);
}

SplitRows split_by_file(const Data& data, Rows rows, const Sources& sources, std::optional<Part> Source::*mark) {
  std::ranges::sort(rows);
  SplitRows parts;
  for (const int64_t row : rows) {
    const Source& source = sources[std::ranges::upper_bound(data.ends, row) - data.ends.begin()];
    parts.at(static_cast<size_t>((source.*mark).value_or(Part::Training))).push_back(row);
  }
  return parts;
}

SplitRows choose_split(const Config& config, const Data& data, Rows rows, const Sources& sources, Notices& notices) {
  const SplitConfig& split = config.preprocessing.split;
  if (sources[0].given) {
    if (split.type != SplitType::Random) notices.note("preprocessing.split is not used, since the sets are given.");
    return split_by_file(data, std::move(rows), sources, &Source::given);
  }
  const auto named = [&](Part part) { return std::ranges::count(sources, part, &Source::named) > 0; };
  if (named(Part::Training) && (named(Part::Validation) || named(Part::Test))) {
    if (split.type != SplitType::Fixed) {
      notices.warn(
          "The dataset has files named for training and files named to be held out, but they are pooled and "
          "split anew. To keep them apart, set preprocessing.split.type to fixed.");
    } else if (!data.table.in_any_file(split.column)) {
      const auto says_eval = [](const Source& source) {
        return source.path.filename().string().find("eval") != std::string::npos;
      };
      if (std::ranges::any_of(sources, says_eval)) notices.correct("files named `eval` are for testing");
      return split_by_file(data, std::move(rows), sources, &Source::named);
    }
  }
  return split_rows(data.table, std::move(rows), split, config.random_seed, notices);
}

void warn_of_shared_rows(const Examples& training, const NumberedExamples& held_out, std::string_view name,
                         const Table& table, Notices& notices) {
  std::unordered_set<std::string_view> unseen;
  for (int64_t i = 0; i < held_out.examples.size(); ++i) unseen.insert(bytes_of(held_out.examples[i].input_ids));
  for (int64_t i = 0; i < training.size() && !unseen.empty(); ++i) unseen.erase(bytes_of(training[i].input_ids));
  Rows shared;
  for (int64_t i = 0; i < held_out.examples.size(); ++i) {
    if (!unseen.contains(bytes_of(held_out.examples[i].input_ids))) shared.push_back(held_out.rows[i]);
  }
  if (shared.empty()) return;
  shared.erase(std::unique(shared.begin(), shared.end()), shared.end());
  notices.warn(
      "The training and {0} sets share {1} of the {0} set's {2}, so the {0} loss will look better than it "
      "is. Remove the duplicates.",
      name, table.describe(shared), held_out.examples.count_rows());
}

// With the set that each row's file is for.
std::string hash_rows(const Data& data, const Sources& sources) {
  Sha256 hash;
  hash.add(data.table.fingerprint());
  for (size_t i = 0; i < sources.size(); ++i) {
    const std::optional<Part> part = sources[i].given ? sources[i].given : sources[i].named;
    if (part) hash.add(fmt::format(" {}:{}:{}", sources[i].given.has_value(), static_cast<int>(*part), data.ends[i]));
  }
  return hash.finish();
}

Splits prepare_splits(const Recipe& recipe, Data data, const Sources& sources, Notices& notices) {
  const Config& config = recipe.config();
  const std::string rows_hash = hash_rows(data, sources);
  const int64_t total = data.table.size();
  Rows rows = total == 0 ? Rows() : sample_rows(total, config.preprocessing, config.random_seed);
  if (std::ssize(rows) < total) notices.note("Using a random sample of {} of the {} rows.", rows.size(), total);
  Tokenising tokenising(recipe, data.table, choose_encoder(recipe, data.table, rows, notices));
  require_rows(data, sources);

  const SplitRows parts = choose_split(config, data, std::move(rows), sources, notices);
  const Examples training = tokenising.run(parts[0]).examples;
  const NumberedExamples validation = tokenising.run(parts[1]);
  const NumberedExamples test = tokenising.run(parts[2]);
  tokenising.report(notices);
  if (training.size() == 0) {
    const int64_t held_out = validation.examples.count_rows() + test.examples.count_rows();
    throw InputError(
        "{}: no row is left to train on: of {}, {} are held out and the rest were dropped or not sampled. "
        "Add rows, or set preprocessing.split.probabilities to [1, 0, 0].",
        sources[0].name, total, held_out);
  }
  warn_of_shared_rows(training, validation, "validation", data.table, notices);
  warn_of_shared_rows(training, test, "test", data.table, notices);
  return {
      training, validation.examples, test.examples, {rows_hash, sha256(recipe.fingerprint()), notices.corrections()}};
}

Config with_chat(Config config, const ChatConfig& chat) {
  config.prompt.chat = chat;
  return config;
}

// Nothing but `implied_chat` if there is one: those tokens are cached under the config that names it.
Splits find_splits(const Config& config, const ModelText& model, const Sources& sources, Notices& notices) {
  const Recipe recipe(config, model);
  const std::string key = cache_key(recipe, sources);
  const CacheEntry entry(cache_directory() / "data", key);
  if (std::optional<Splits> cached = entry.load(notices)) return *cached;
  Data data = read_data(config, sources, notices);
  if (const auto chat = implied_chat(recipe, data.table, notices)) return {.implied_chat = chat};
  const Splits splits = prepare_splits(recipe, std::move(data), sources, notices);
  const bool changed_meanwhile = cache_key(recipe, sources) != key;
  return changed_meanwhile ? splits : entry.store(splits, notices);
}

NumberedExamples tokenise_in_order(const Config& config, const ModelText& model, const Sources& sources,
                                   std::optional<int64_t> limit, Notices& notices) {
  const Recipe recipe(config, model);
  Data data = read_data(config, sources, notices);
  if (const auto chat = implied_chat(recipe, data.table, notices)) {
    return tokenise_in_order(with_chat(config, *chat), model, sources, limit, notices);
  }
  Rows rows = ascending(data.table.size());
  Tokenising tokenising(recipe, data.table, choose_encoder(recipe, data.table, rows, notices));
  require_rows(data, sources);
  rows.resize(std::min(std::ssize(rows), limit.value_or(INT64_MAX)));
  NumberedExamples result = tokenising.run(rows);
  tokenising.report(notices);
  return result;
}

void append(const Examples& examples, size_t dataset, ExamplesBuilder& all) {
  for (int64_t index = 0; index < examples.size(); ++index) {
    Tag tag = examples.tag(index);
    tag.dataset = static_cast<int32_t>(dataset + 1);
    all.add(examples[index], tag);
  }
}

// Each dataset is sampled and split on its own, so that changing one leaves the others' held-out rows as they are.
Splits load_mixture(const Config& config, const ModelText& model) {
  std::array<ExamplesBuilder, 3> parts;
  Provenance provenance;
  for (size_t index = 0; index < config.datasets.size(); ++index) {
    const Splits own = load_splits(config.for_dataset(index), model);
    append(own.training, index, parts[0]);
    append(own.validation, index, parts[1]);
    append(own.test, index, parts[2]);
    provenance = {sha256(provenance.rows + own.provenance.rows), sha256(provenance.recipe + own.provenance.recipe)};
  }
  Splits splits{std::move(parts[0]).finish(), std::move(parts[1]).finish(), std::move(parts[2]).finish(), provenance};
  if (!config.validation_set.empty()) splits.validation = load_rows(config, model, {}, Part::Validation).examples;
  if (!config.test_set.empty()) splits.test = load_rows(config, model, {}, Part::Test).examples;
  if (!config.validation_set.empty() || !config.test_set.empty()) {
    splits.provenance.rows = sha256(provenance.rows + splits.validation.fingerprint() + splits.test.fingerprint());
  }
  return splits;
}

}  // namespace

Splits load_splits(const Config& config, const ModelText& model) {
  if (!config.datasets.empty()) return load_mixture(config, model);
  const Sources sources = find_sources(config);
  Notices notices;
  Splits splits = find_splits(config, model, sources, notices);
  if (const std::optional<ChatConfig> chat = splits.implied_chat) {
    splits = find_splits(with_chat(config, *chat), model, sources, notices);
    splits.implied_chat = chat;
  }
  return splits;
}

NumberedExamples load_rows(const Config& config, const ModelText& model, std::optional<int64_t> limit,
                           std::optional<Part> only) {
  Notices notices;
  if (only || config.datasets.empty())
    return tokenise_in_order(config, model, find_sources(config, only), limit, notices);
  ExamplesBuilder all;
  std::vector<int64_t> rows;
  for (size_t index = 0; index < config.datasets.size(); ++index) {
    const NumberedExamples own = load_rows(config.for_dataset(index), model, limit);
    append(own.examples, index, all);
    rows.insert(rows.end(), own.rows.begin(), own.rows.end());
  }
  return {std::move(all).finish(), rows};
}

ModelText read_model_text(const fs::path& folder, const std::vector<std::string>& new_tokens) {
  const fs::path path = folder / "config.json";
  const Json whole = read_json(path);
  const Json& config = whole.contains("text_config") && whole["text_config"].is_object() ? whole["text_config"] : whole;
  const auto count = [&](const char* key) -> std::optional<int64_t> {
    if (!config.contains(key) || config[key].is_null()) return std::nullopt;
    if (config[key].is_number_integer() && config[key] > 0 && config[key] <= INT32_MAX) return config[key];
    throw InputError("{}: {} must be a positive whole number. Repair the file or fetch it again.", path.string(), key);
  };

  std::optional<int64_t> vocabulary = count("vocab_size");
  std::optional<int64_t> context = count("max_sequence_length");
  if (!context) context = count("max_position_embeddings");
  if (!context) context = count("n_positions");
  if (config.contains("model_type") && config["model_type"] == "gemma3_text") {  // whose files leave out its defaults
    vocabulary = vocabulary.value_or(262'208);
    context = context.value_or(131'072);
  }
  if (!vocabulary) throw InputError("{}: vocab_size is missing. Repair the file or fetch it again.", path.string());
  const GrownTokenizer tokenizer = add_special_tokens(folder, new_tokens);
  return {tokenizer.folder, tokenizer.vocabulary(*vocabulary), context.value_or(2048)};
}

DataIdentity identify(const Splits& splits) {
  return {sha256(splits.training.fingerprint() + splits.validation.fingerprint() + splits.test.fingerprint()),
          splits.provenance.rows, splits.provenance.recipe};
}

std::optional<DataChange> find_change(const DataIdentity& before, const DataIdentity& now,
                                      const Corrections& corrections) {
  if (before.tokens.empty() || before.tokens == now.tokens) return std::nullopt;
  if (before.rows.empty() && !corrections.empty()) {
    return DataChange{true, "this release makes other tokens of the rows (" +
                                join({corrections.begin(), corrections.end()}, "; ") +
                                "), and cannot tell whether the data has changed too"};
  }
  if (before.rows != now.rows) return DataChange{false, "the data has changed"};
  if (before.recipe != now.recipe) return DataChange{false, "the tokenizer or the chat template has changed"};
  return DataChange{true, "the same rows now give other tokens or splits"};
}

}  // namespace finetune
