#include "data/encode/encoder.h"

#include "base/resources.h"
#include "base/strings.h"
#include "data/encode/feedback.h"
#include "data/encode/picture_rows.h"
#include "data/identity.h"
#include "text/chat_sources.h"

namespace finetune {
namespace {

std::vector<Table::Column> configured_columns(const Config& config) {
  if (config.prompt.document_column) return {{*config.prompt.document_column}};
  return config.prompt.chat ? chat_columns(config) : text_columns(config);
}

bool has_configured_text(const RawRows& raw) {
  std::vector<Table::Column> needed = configured_columns(raw.config());
  if (raw.config().prompt.chat) needed.resize(1);
  if (raw.config().prompt.needs_features() && !raw.answered()) needed.pop_back();
  return std::ranges::all_of(needed, [&](const Table::Column& column) {
    return column.name != "input_ids" && raw.table.in_any_file(column.name);
  });
}

RowEncoder encoder_for_kind(const RawRows& raw) {
  const Config& config = raw.config();
  const bool has_ids = raw.table.in_any_file("input_ids");
  // Ids beside the text may come from another model's tokenizer, so the text wins if the config names it.
  if ((has_ids || raw.table.in_any_file(kSegments)) && !has_configured_text(raw)) {
    for (const Table::Column& column : picture_columns(config)) {
      if (raw.table.in_any_file(column.name))
        raw.refuse_unread(column.name, {raw.table.size(), 0}, "Pictures need rows of text, not tokens or segments.");
    }
    if (!raw.answered() || !config.classifies()) return has_ids ? token_encoder(raw) : segment_encoder(raw);
    throw InputError("{}: a category needs its labels as text, in the column '{}'. Add it, with the prompt's columns.",
                     raw.table.where(0), config.output_feature.value().column);
  }
  if (has_ids)
    raw.notices.note("The column input_ids is not used, since the data also has the text that the config names.");
  if (config.prompt.document_column) return document_encoder(raw);
  if (raw.answered() && config.trainer.objective().supervised()) check_for_preferences(raw);
  return config.prompt.chat ? chat_encoder(raw) : text_encoder(raw);
}

constexpr int64_t kRowsAtOnce = 16'384;  // bounds the memory of rows that are not yet packed
constexpr size_t kMostRemarks = 50;      // data may have another key in every row
constexpr std::string_view kNothingToLearn =
    "with nothing to learn: no assistant turn, or no label after the first token";
constexpr std::string_view kTooLong = "for their length, as preprocessing.drop_long_rows asks";

void check_ids(const Encoded& row, int64_t vocabulary) {
  const auto check = [&](int32_t id, const char* column) {
    if (id >= 0 && id < vocabulary) return;
    throw InputError("{} has the token {}, but the model's ids run from 0 to {}. Use the tokenizer of this model.",
                     column, id, vocabulary - 1);
  };
  for (const int32_t id : row.input_ids) {
    if (row.pictures.empty() || !is_picture_token(id)) check(id, "input_ids");
  }
  for (const int32_t label : row.labels) {
    if (label != kNoLabel) check(label, "labels");
  }
  for (const Encoded& other : row.rest) check_ids(other, vocabulary);
}

bool learns(const Encoded& example) {
  return !example.labels.empty() && count_labels({example.input_ids, example.labels}) > 0;
}

}  // namespace

Encoded Encoded::of(std::vector<Encoded> examples) {
  Encoded result = std::move(examples.front());
  std::move(examples.begin() + 1, examples.end(), std::back_inserter(result.rest));
  return result;
}

void Encoded::cut_to(size_t length) {
  if (input_ids.size() <= length) return;
  const bool loses_labels = std::any_of(labels.begin() + static_cast<ptrdiff_t>(length), labels.end(),
                                        [](int32_t label) { return label != kNoLabel; });
  (loses_labels ? target_cut : prompt_cut) = true;
  while (!pictures.empty() && length > 0 && labels[length - 1] == kNoLabel) --length;
  input_ids.resize(length);
  labels.resize(length);
}

Recipe::Recipe(const Config& config, const ModelText& model) : config_(config), model_(model) {
  if (max_length() < 2)
    throw ConfigError("preprocessing.global_max_sequence_length must be at least 2: a token to read and one to learn.");
  try {
    tokenizer_ = load_tokenizer(model.folder);
  } catch (const InputError&) {
    tokenizer_failure_ = std::current_exception();
  }
  if (const std::optional<ChatConfig>& chat = config.prompt.chat) {
    const OrderedJson variables =
        chat->template_kwargs.empty() ? OrderedJson() : OrderedJson::parse(chat->template_kwargs);
    const auto text = chat->template_file ? std::nullopt : configured_chat_template(config.prompt, model.folder);
    chat_template_ = std::make_unique<ChatTemplate>(
        model.folder, ChatOptions{chat->template_file, model.date, variables, chat->keep_reasoning, text});
    if (chat->template_from && tokenizer_ && !chat_template_->end_of_turn_id(*tokenizer_)) {
      throw ConfigError(
          "prompt.chat.template_from: the template of {} ends a turn with no special token of this model, so an answer "
          "would never stop. Add the template's markers to model_parameters.new_tokens.",
          *chat->template_from);
    }
  }
}

const Tokenizer& Recipe::tokenizer() const {
  if (tokenizer_failure_) std::rethrow_exception(tokenizer_failure_);
  return *tokenizer_;
}

std::string Recipe::fingerprint() const {
  return fmt::format("{} {} {} {}", model_.vocabulary_size, context(), tokenizer_ ? tokenizer_->fingerprint() : "-",
                     chat_template_ ? chat_template_->fingerprint() : "-");
}

std::vector<Table::Column> encoder_columns(const Config& config) {
  std::vector<Table::Column> columns = configured_columns(config);
  for (Table::Column& column : columns) column.text_only = !config.prompt.chat || config.prompt.chat->user;
  extend(columns, token_columns());
  if (config.trainer.compares_answers()) add_preference_columns(config.trainer, columns);
  extend(columns, picture_columns(config));
  return columns;
}

RowEncoder choose_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices) {
  const RawRows raw{recipe, table, rows, notices};
  const TrainerConfig& trainer = recipe.config().trainer;
  if (trainer.samples_answers()) return prompt_row_encoder(raw);
  if (!trainer.compares_answers()) return encoder_for_kind(raw);
  const bool ids = table.in_any_file(kChosenIds) && !has_configured_text(raw);
  RowEncoder answers = ids ? token_pair_encoder(raw) : encoder_for_kind(raw);
  const std::string& rejected = trainer.preference.rejected_column;
  return rejected.empty() ? answers : with_roles(std::move(answers), ids ? kRejectedIds : rejected, raw);
}

RowEncoder choose_prompt_encoder(const Recipe& recipe, Table& table, size_t longest, Notices& notices) {
  Rows rows = ascending(table.size());
  return encoder_for_kind({recipe, table, rows, notices, longest});
}

Tokenising::Tokenising(const Recipe& recipe, Table& table, Rows& rows, Notices& notices)
    : recipe_(recipe),
      table_(table),
      encoder_(choose_encoder(recipe, table, rows, notices)),
      own_columns_(Table(encoder_columns(recipe.config())).columns().size()) {}

uint64_t Tokenising::hash_of(int64_t row) const {
  RowHash hash;
  for (size_t column = 0; column < own_columns_; ++column) {
    if (const std::string_view text = table_.at(row, column).text; !text.empty()) hash.add(text);
  }
  return hash.value();
}

NumberedExamples Tokenising::run(const Rows& rows) {
  const int64_t total = std::ssize(rows);
  std::optional<ProgressBar> progress;
  if (total > 4 * kRowsAtOnce) progress.emplace("tokenising", total);
  ExamplesBuilder examples;
  Rows kept;
  for (int64_t start = 0; start < total; start += kRowsAtOnce) {
    std::vector<Encoded> batch(std::min(kRowsAtOnce, total - start));
    parallel_for(batch.size(),
                 [&](size_t i) { batch[i] = encode_row(encoder_, table_, rows[start + i], recipe_.model()); });
    for (size_t i = 0; i < batch.size(); ++i) {
      if (!count(rows[start + i], batch[i])) continue;
      uint64_t hash = hash_of(rows[start + i]);
      for (const auto& picture : batch[i].pictures)  // other data may have other pictures at the same paths
        hash = RowHash().add(std::to_string(hash)).add(picture->digest).value();
      const auto add = [&](const Encoded& one) {
        examples.add({one.input_ids, one.labels},
                     {.role = one.role, .text = one.text, .row_hash = hash, .origin = table_.origin(rows[start + i])});
        kept.push_back(rows[start + i]);
      };
      add(batch[i]);
      std::ranges::for_each(batch[i].rest, add);
    }
    if (progress) progress->update(start + std::ssize(batch));
  }
  return {std::move(examples).finish(), std::move(kept)};
}

Encoded encode_row(const RowEncoder& encoder, const Table& table, int64_t row, const ModelText& model) {
  try {
    Encoded encoded = encoder(row);
    check_ids(encoded, model.vocabulary_size);
    return encoded;
  } catch (const InputError& error) {
    throw InputError("{}: {}", table.where(row), error.what());
  }
}

bool Tokenising::count(int64_t row, const Encoded& encoded) {
  std::vector<Remark> remarks = encoded.remarks;
  for (const Encoded& other : encoded.rest) {  // which repeats the remarks on the prompt
    std::ranges::copy_if(other.remarks, std::back_inserter(remarks),
                         [&](const Remark& remark) { return std::ranges::count(encoded.remarks, remark) == 0; });
  }
  for (const Remark& remark : remarks) {
    auto& [rows, turns, last_row] = remarks_.try_emplace(remark, Count{{0, row}}).first->second;
    rows = {rows.rows + (std::exchange(last_row, row) == row ? 0 : 1), std::min(rows.first_row, row)};
    ++turns;
  }
  const auto any = [&](bool Encoded::*flag) { return encoded.*flag || std::ranges::any_of(encoded.rest, flag); };
  const bool cut_label = recipe_.config().classifies() && encoded.target_cut;
  std::string_view dropped = encoded.dropped;
  for (const Encoded& other : encoded.rest) dropped = dropped.empty() ? other.dropped : dropped;
  if (recipe_.config().preprocessing.drop_long_rows && (any(&Encoded::prompt_cut) || any(&Encoded::target_cut))) {
    dropped_[kTooLong].push_back(row);
  } else if (!learns(encoded) || !std::ranges::all_of(encoded.rest, learns) || cut_label) {
    (any(&Encoded::target_cut) ? cut_away_ : dropped_[kNothingToLearn]).push_back(row);
  } else if (!dropped.empty()) {
    dropped_[dropped].push_back(row);
  } else {
    if (any(&Encoded::prompt_cut)) prompt_cut_.push_back(row);
    if (any(&Encoded::target_cut)) target_cut_.push_back(row);
    return true;
  }
  return false;
}

void Tokenising::report(Notices& notices) const {
  const auto warn = [&](const Rows& rows, std::string_view before, const std::string& after) {
    if (!rows.empty()) notices.warn("{} {}{}", before, table_.describe(rows), after);
  };
  const auto length = static_cast<int64_t>(recipe_.max_length());
  const std::string row_cap = length < recipe_.context()
                                  ? fmt::format("Raise preprocessing.global_max_sequence_length ({})", length)
                                  : fmt::format("Shorten the rows to the model's context ({} tokens)", length);
  const auto fix = [&](const std::optional<FeatureConfig>& feature) {
    if (!feature || !feature->max_sequence_length) return row_cap + ".";
    return fmt::format("{}, or raise the max_sequence_length of '{}' ({}).", row_cap, feature->name,
                       *feature->max_sequence_length);
  };
  warn(prompt_cut_, "Truncated the prompt of", ", inside its longest text. " + fix(recipe_.config().input_feature));
  warn(target_cut_, "Truncated the target of",
       ": a target cut short does not teach the model to stop. " + fix(recipe_.config().output_feature));
  warn(cut_away_, "Dropped", " in which truncation left nothing to learn. " + row_cap + ".");
  for (const auto& [reason, rows] : dropped_) warn(rows, "Dropped", fmt::format(" {}.", reason));

  std::vector<std::pair<Remark, Count>> remarks(remarks_.begin(), remarks_.end());
  std::ranges::stable_sort(remarks, std::greater(), [](const auto& entry) { return entry.second.rows.rows; });
  for (const auto& [remark, count] : std::span(remarks).first(std::min(remarks.size(), kMostRemarks))) {
    const std::string turns =
        remark.of_turn ? fmt::format("{} turn{} of ", count.turns, count.turns == 1 ? "" : "s") : "";
    notices.warn("{}, in {}{}. {}", remark.what, turns, table_.describe(count.rows), remark.advice);
  }
  if (remarks.size() > kMostRemarks) notices.warn("{} rarer warnings are not shown.", remarks.size() - kMostRemarks);
}

Markers::Markers(const Recipe& recipe)
    : tokenizer_(recipe.tokenizer()), opening_(tokenizer_.encode("", Tokenizer::Specials::AddBefore)) {
  const std::optional<int32_t> eos = tokenizer_.eos_id();
  if (!eos) {
    throw InputError(
        "{}: the tokenizer names no end-of-sequence token, so the model could not learn to stop. "
        "Set eos_token in tokenizer_config.json.",
        recipe.model().folder.string());
  }
  eos_ = *eos;
}

Encoded Markers::opened(std::span<const int32_t> ids) const {
  const size_t size = opening_.size();
  while (size > 0 && ids.size() >= size && std::ranges::equal(ids.first(size), opening_)) ids = ids.subspan(size);
  Encoded result{opening_};
  extend(result.input_ids, ids);
  return result;
}

TokenIds Markers::without_eos(TokenIds ids) const {
  for (size_t end = ids.size(); end > 0; --end) {
    if (ids[end - 1] == eos_) {
      ids.resize(end - 1);
    } else if (!trim(tokenizer_.decode({&ids[end - 1], 1}, false)).empty()) {
      break;
    }
  }
  return ids;
}

}  // namespace finetune
