#include "data/dataset.h"

#include "base/sha256.h"
#include "base/strings.h"
#include "data/cache.h"
#include "data/encode/encoder.h"
#include "data/order.h"
#include "data/split.h"

namespace finetune {
namespace {

using Sources = std::vector<Source>;

// A reward command gets all of a row's columns. Their names are known only after a first reading.
SourceRows read_data(const Config& config, const Sources& sources, Notices& notices) {
  std::vector<Table::Column> columns = encoder_columns(config);
  const SplitConfig& split = config.preprocessing.split;
  if (split.type != SplitType::Random) columns.push_back({split.column});
  SourceRows data = read_sources(sources, columns, notices);
  if (!config.trainer.samples_answers() || data.table.unread().empty()) return data;
  for (const auto& [name, tally] : data.table.unread()) columns.push_back({name});
  return read_sources(sources, columns, notices);
}

// Call this after choosing the encoder, since its error for a missing column is more helpful.
void require_rows(const SourceRows& data) {
  if (data.table.size() == 0)
    throw InputError("{}: there are no rows in the file. Check its content.", data.sources[0].name);
}

// Includes the split that each file is given or named for.
std::string hash_rows(const SourceRows& data) {
  Sha256 hash;
  hash.add(data.table.fingerprint());
  for (size_t i = 0; i < data.sources.size(); ++i) {
    const Source& source = data.sources[i];
    const std::optional<Part> part = source.given ? source.given : source.named;
    if (part) hash.add(fmt::format(" {}:{}:{}", source.given.has_value(), static_cast<int>(*part), data.ends[i]));
  }
  return hash.finish();
}

std::string hash_split(const SplitRows& parts) {
  Sha256 hash;
  for (const Rows& rows : parts) hash.add(fmt::format("{}:", rows.size())).add(bytes_of<int64_t>(rows));
  return hash.finish();
}

Splits prepare_splits(const Recipe& recipe, SourceRows data, Notices& notices) {
  const Config& config = recipe.config();
  const SplitConfig& split = config.preprocessing.split;
  const std::string rows_hash = hash_rows(data);
  const int64_t total = data.table.size();
  Rows rows = total == 0 ? Rows() : sample_rows(total, config.preprocessing, config.split_seed());
  if (std::ssize(rows) < total) notices.note("Using a random sample of {} of the {} rows.", rows.size(), total);
  Tokenising tokenising(recipe, data.table, rows, notices);
  require_rows(data);

  const auto hash_of = [&](int64_t row) { return tokenising.hash_of(row); };
  const auto [parts, drawn] = choose_split(config, data, std::move(rows), hash_of, notices);
  std::array sets = {tokenising.run(parts[0]), tokenising.run(parts[1]), tokenising.run(parts[2])};
  tokenising.report(notices);
  if (config.prompt.document_column && drawn && split.may_be_random() && !split.whole_documents)
    divide_documents(sets, split.probabilities, notices);
  const auto& [training, validation, test] = sets;
  if (training.examples.size() == 0) {
    throw InputError(
        "{}: no row is left to train on: of {}, {} are held out and the rest were dropped or not sampled. "
        "Add rows, or set preprocessing.split to {{type: random, probabilities: [1, 0, 0]}}.",
        data.sources[0].name, total, validation.examples.count_rows() + test.examples.count_rows());
  }
  Splits splits{training.examples,
                validation.examples,
                test.examples,
                {rows_hash, sha256(recipe.fingerprint()), hash_split(parts), drawn}};
  if (const Pictures pictures = splits.pictures_in(recipe.pictures()); !pictures.empty()) {
    const auto digests = transformed(pictures, [](const auto& picture) { return picture->digest; });
    splits.provenance.rows = sha256(rows_hash + join(digests));
    splits.provenance.recipe = sha256(recipe.fingerprint() + recipe.pictures().processor().fingerprint());
  }
  return splits;
}

Config with_chat(Config config, const ChatConfig& chat) {
  config.prompt.chat = chat;
  return config;
}

// If the rows imply a chat, returns only `implied_chat`: their tokens are cached under the config that has that chat.
Splits find_splits(const Config& config, const ModelText& model, const Sources& sources, Notices& notices) {
  const Recipe recipe(config, model);
  const std::string key = cache_key(recipe, sources);
  const CacheEntry entry(cache_directory() / "data", key);
  if (std::optional<Splits> cached = entry.load(notices, recipe.pictures())) return *cached;
  SourceRows data = read_data(config, sources, notices);
  if (const auto chat = implied_chat(recipe, data.table, notices)) return {.implied_chat = chat};
  const Splits splits = prepare_splits(recipe, std::move(data), notices);
  const bool changed_meanwhile = cache_key(recipe, sources) != key;
  return changed_meanwhile ? splits : entry.store(splits, notices, splits.pictures_in(recipe.pictures()));
}

NumberedExamples tokenise_in_order(const Config& config, const ModelText& model, const Sources& sources,
                                   std::optional<int64_t> limit, Notices& notices) {
  const Recipe recipe(config, model);
  SourceRows data = read_data(config, sources, notices);
  if (const auto chat = implied_chat(recipe, data.table, notices))
    return tokenise_in_order(with_chat(config, *chat), model, sources, limit, notices);
  Rows rows = ascending(data.table.size());
  Tokenising tokenising(recipe, data.table, rows, notices);
  require_rows(data);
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
  Splits splits;
  Provenance& provenance = splits.provenance;
  for (size_t index = 0; index < config.datasets.size(); ++index) {
    const Splits own = load_splits(config.for_dataset(index), model);
    append(own.training, index, parts[0]);
    append(own.validation, index, parts[1]);
    append(own.test, index, parts[2]);
    const auto& [rows, recipe, split, drawn] = own.provenance;
    provenance = {sha256(provenance.rows + rows), sha256(provenance.recipe + recipe), sha256(provenance.split + split),
                  provenance.drawn || drawn};
    splits.modified = std::max(splits.modified, own.modified);
  }
  splits.training = std::move(parts[0]).finish();
  splits.validation = std::move(parts[1]).finish();
  splits.test = std::move(parts[2]).finish();
  if (!config.validation_set.empty()) splits.validation = load_rows(config, model, {}, Part::Validation).examples;
  if (!config.test_set.empty()) splits.test = load_rows(config, model, {}, Part::Test).examples;
  if (!config.validation_set.empty() || !config.test_set.empty())
    provenance.rows = sha256(provenance.rows + splits.validation.fingerprint() + splits.test.fingerprint());
  return splits;
}

}  // namespace

Pictures Splits::pictures_in(const PictureSet& known) const {
  if (known.all().empty()) return {};  // spares a run on text a pass over all its tokens
  Pictures all;
  std::set<const KnownPicture*> seen;
  for (const Examples* split : {&training, &validation, &test}) {
    for (auto& picture : known.among(split->arrays().input_ids))
      if (seen.insert(picture.get()).second) all.push_back(std::move(picture));
  }
  return all;
}

Splits load_splits(const Config& config, const ModelText& model) {
  if (!config.datasets.empty()) return load_mixture(config, model);
  const Sources sources = find_sources(config);
  Notices notices;
  Splits splits = find_splits(config, model, sources, notices);
  if (const std::optional<ChatConfig> chat = splits.implied_chat) {
    splits = find_splits(with_chat(config, *chat), model, sources, notices);
    splits.implied_chat = chat;
  }
  for (const Source& source : sources) splits.modified = std::max(splits.modified, fs::last_write_time(source.path));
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
    extend(rows, own.rows);
  }
  return {std::move(all).finish(), rows};
}

RowList rows_in_training(const Config& config, const Examples& training) {
  return filtered(training.rows(), [&](int64_t row) {
    const int32_t dataset = training.tag(row).dataset;
    return dataset == 0 || config.datasets.at(dataset - 1).weight != 0;
  });
}

}  // namespace finetune
