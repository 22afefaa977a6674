#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/encoder.h"
#include "data/encode/missing.h"
#include "data/read/encoding.h"
#include "data/split/order.h"
#include "text/prompt_template.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

using Ids = std::vector<int32_t>;
using Specials = Tokenizer::Specials;

const FeatureConfig& present(const std::optional<FeatureConfig>& feature) {
  if (!feature) throw std::logic_error("a config without prompt.chat has both features");
  return *feature;
}

PromptTemplate template_of(const Config& config) {
  return {config.prompt.text, config.prompt.task, present(config.input_feature).column};
}

bool cut(Ids& ids, size_t length) {
  const bool too_long = ids.size() > length;
  if (too_long) ids.resize(length);
  return too_long;
}

size_t cap_of(const FeatureConfig& feature) { return feature.max_sequence_length.value_or(INT64_MAX); }

class TextEncoder {
 public:
  TextEncoder(const Recipe& recipe, const Table& table)
      : table_(table),
        tokenizer_(recipe.tokenizer()),
        input_(present(recipe.config().input_feature)),
        output_(present(recipe.config().output_feature)),
        template_(template_of(recipe.config())),
        max_length_(recipe.max_length()),
        target_column_(table.index_of(output_.column)) {
    for (const std::string& column : template_.columns()) prompt_columns_.push_back(table.index_of(column));
    const std::optional<int32_t> eos = tokenizer_.eos_id();
    if (!eos) {
      throw InputError(
          "{}: the tokenizer names no end-of-sequence token, so the model could not learn to stop. "
          "Set eos_token in tokenizer_config.json.",
          recipe.model().folder.string());
    }
    eos_ = *eos;
    opening_ = tokenizer_.encode("", Specials::AddBefore);
    tokenizer_closes_ = tokenizer_.encode("", Specials::Add).size() > opening_.size();
  }

  void check_room_for_cells() const {
    const std::vector<std::string_view> no_cells(prompt_columns_.size());
    const size_t fixed = encode_prompt(template_.render(no_cells)).input_ids.size();
    if (fixed <= std::min(cap_of(input_), max_length_)) return;
    throw ConfigError("prompt.template has {} tokens of its own, but {} allows {}. Raise that or shorten the template.",
                      fixed,
                      fixed > max_length_ ? "preprocessing.global_max_sequence_length, or the model's context,"
                                          : "the input feature's max_sequence_length",
                      fixed > max_length_ ? max_length_ : cap_of(input_));
  }

  Encoded prompt_of(int64_t row) const {
    std::vector<std::string_view> cells;
    cells.reserve(prompt_columns_.size());
    for (const size_t column : prompt_columns_) cells.push_back(table_.at(row, column).text);
    Encoded result = encode_prompt(template_.render(cells));
    result.prompt_cut = cut(result.input_ids, cap_of(input_));
    return result;
  }

  Encoded operator()(int64_t row) const {
    Encoded result = prompt_of(row);
    Ids prompt = std::exchange(result.input_ids, {});
    Ids target = encode(table_.at(row, target_column_).text, output_);
    if (remove_final_eos(target)) result.corrections.emplace(kNotDoubled);
    result.target_empty = target.empty();
    result.target_cut = cut(target, cap_of(output_));
    if (!result.target_cut) target.push_back(eos_);
    // The end of a long row goes first. But a prompt that fills the row would leave nothing to learn, so it gives up
    // as much as half of the row.
    if (prompt.size() >= max_length_) {
      result.prompt_cut |= cut(prompt, max_length_ - std::min(target.size(), max_length_ / 2));
    }
    result.target_cut |= cut(target, max_length_ - prompt.size());

    result.labels.assign(prompt.size(), kNoLabel);
    result.labels.insert(result.labels.end(), target.begin(), target.end());
    result.input_ids = std::move(prompt);
    result.input_ids.insert(result.input_ids.end(), target.begin(), target.end());
    return result;
  }

 private:
  static constexpr const char* kNotDoubled = "BOS and EOS are not doubled";

  Ids encode(std::string_view text, const FeatureConfig& feature) const {
    return tokenizer_.encode(feature.lowercase ? lower_case(text) : text, Specials::Omit);
  }

  // With one BOS, if the tokenizer adds that, whether or not the text has its own. An EOS that it adds is left out.
  Encoded encode_prompt(std::string_view text) const {
    const Ids ids = encode(text, input_);
    std::span<const int32_t> rest = ids;
    while (!opening_.empty() && rest.size() >= opening_.size() &&
           std::ranges::equal(rest.first(opening_.size()), opening_)) {
      rest = rest.subspan(opening_.size());
    }
    Encoded result{opening_};
    result.input_ids.insert(result.input_ids.end(), rest.begin(), rest.end());
    if (rest.size() < ids.size()) result.corrections.emplace(kNotDoubled);
    if (tokenizer_closes_) result.corrections.emplace("no EOS comes between prompt and target");
    return result;
  }

  // With any white space behind it. Says whether there was one.
  bool remove_final_eos(Ids& target) const {
    const size_t size = target.size();
    for (size_t end = size; end > 0; --end) {
      if (target[end - 1] == eos_) {
        target.resize(end - 1);
      } else if (!trim(tokenizer_.decode({&target[end - 1], 1}, false)).empty()) {
        break;
      }
    }
    return target.size() < size;
  }

  const Table& table_;
  const Tokenizer& tokenizer_;
  const FeatureConfig& input_;
  const FeatureConfig& output_;
  PromptTemplate template_;
  size_t max_length_;
  size_t target_column_;
  std::vector<size_t> prompt_columns_;
  int32_t eos_ = 0;
  Ids opening_;
  bool tokenizer_closes_ = false;
};

void note_empty_fields(const PromptTemplate& prompt, const FeatureConfig& input, const Table& table, const Rows& rows,
                       Notices& notices) {
  const bool has_strategy = input.missing_value_strategy != MissingValues::FillWithConst;
  for (const std::string& column : prompt.columns()) {
    const Rows gaps = rows_without(table, table.index_of(column), rows);
    if (gaps.empty()) continue;
    notices.note("'{}' is missing in {}, so the template has nothing there.{}", column, table.describe(gaps),
                 has_strategy ? " missing_value_strategy does not apply to a template's fields." : "");
  }
}

// Checks the columns that the prompt reads, and deals with their missing values.
TextEncoder prepare_prompts(const Recipe& recipe, Table& table, Rows& rows, bool answered, Notices& notices) {
  const Config& config = recipe.config();
  FeatureConfig input = present(config.input_feature);
  const bool templated = config.prompt.text || config.prompt.task;
  const PromptTemplate prompt = template_of(config);
  for (const std::string& column : prompt.columns())
    table.require(column, templated ? "the prompt" : "the input feature");
  if (answered) table.require(present(config.output_feature).column, "the output feature");
  if (!answered && input.missing_value_strategy == MissingValues::DropRow)
    input.missing_value_strategy = MissingValues::FillWithConst;

  TextEncoder encoder(recipe, table);
  if (templated) {
    encoder.check_room_for_cells();
    note_empty_fields(prompt, input, table, rows, notices);
  } else {
    handle_missing(input, table, rows, notices);
  }
  return encoder;
}

}  // namespace

std::vector<std::string> prompt_columns(const Config& config) { return template_of(config).columns(); }

std::vector<Table::Column> text_columns(const Config& config) {
  const PromptTemplate prompt = template_of(config);
  if (prompt.columns().empty()) {
    throw ConfigError("prompt.template uses no column, so every prompt would be the same. Add {{a_column}} to it.");
  }
  std::vector<Table::Column> columns;
  for (const std::string& name : prompt.columns()) columns.push_back({name});
  columns.push_back({present(config.output_feature).column});
  return columns;
}

RowEncoder text_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices) {
  TextEncoder encoder = prepare_prompts(recipe, table, rows, /*answered=*/true, notices);
  handle_missing(present(recipe.config().output_feature), table, rows, notices);
  warn_of_unread_columns(
      table, [](const std::string& name) { return name == "system" || name == "system_prompt" || name == "history"; },
      "Name it in prompt.template, or set prompt.chat.column and prompt.chat.completion_column.", notices);
  return encoder;
}

RowEncoder text_prompt_encoder(const Recipe& recipe, Table& table, Notices& notices) {
  Rows rows = ascending(table.size());
  return [encoder = prepare_prompts(recipe, table, rows, /*answered=*/false, notices)](int64_t row) {
    return encoder.prompt_of(row);
  };
}

}  // namespace finetune
