#include "data/encode/encoder.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

std::vector<Table::Column> configured_columns(const Config& config) {
  return config.prompt.chat ? chat_columns(*config.prompt.chat) : text_columns(config);
}

bool has_configured_text(const Config& config, const Table& table, bool answered) {
  std::vector<Table::Column> needed = configured_columns(config);
  if (config.prompt.chat) needed.resize(1);
  if (!config.prompt.chat && !answered) needed.pop_back();
  return std::ranges::all_of(needed, [&](const Table::Column& column) {
    return column.name != "input_ids" && table.in_any_file(column.name);
  });
}

bool is_segmented(const Config& config, const Table& table, bool answered) {
  return table.in_any_file(kSegments) && !has_configured_text(config, table, answered);
}

// Ids beside the text may come from another model's tokenizer, so the text wins if the config names it.
bool is_tokenised(const Config& config, const Table& table, bool answered, Notices& notices) {
  if (!table.in_any_file("input_ids")) return false;
  const bool has_text = has_configured_text(config, table, answered);
  if (has_text)
    notices.note("The column input_ids is not used, since the data also has the text that the config names.");
  return !has_text;
}

}  // namespace

void Encoded::cut_to(size_t length) {
  if (input_ids.size() <= length) return;
  target_cut = std::any_of(labels.begin() + static_cast<ptrdiff_t>(length), labels.end(),
                           [](int32_t label) { return label != kNoLabel; });
  input_ids.resize(length);
  labels.resize(length);
  prompt_cut = !target_cut;
}

Recipe::Recipe(const Config& config, const ModelText& model) : config_(config), model_(model) {
  if (max_length() < 2) {
    throw ConfigError("preprocessing.global_max_sequence_length must be at least 2: a token to read and one to learn.");
  }
  try {
    tokenizer_ = load_tokenizer(model.folder);
  } catch (const InputError&) {
    tokenizer_failure_ = std::current_exception();
  }
  if (const std::optional<ChatConfig>& chat = config.prompt.chat) {
    const OrderedJson variables =
        chat->template_kwargs.empty() ? OrderedJson() : OrderedJson::parse(chat->template_kwargs);
    chat_template_ = std::make_unique<ChatTemplate>(
        model.folder, ChatOptions{chat->template_file, model.date, variables, chat->keep_reasoning});
  }
}

Recipe::~Recipe() = default;

size_t Recipe::max_length() const {
  return std::min(context(), config_.preprocessing.global_max_sequence_length.value_or(INT64_MAX));
}

const Tokenizer& Recipe::tokenizer() const {
  if (tokenizer_failure_) std::rethrow_exception(tokenizer_failure_);
  return *tokenizer_;
}

std::string Recipe::fingerprint() const {
  return fmt::format("{} {} {} {}", model_.vocabulary_size, context(), tokenizer_ ? tokenizer_->fingerprint() : "-",
                     chat_template_ ? chat_template_->fingerprint() : "-");
}

void warn_of_unread_columns(const Table& table, const std::function<bool(const std::string&)>& matters,
                            std::string_view advice, Notices& notices) {
  for (const auto& [name, tally] : table.unread()) {
    if (!matters(ascii_lower(trim(name)))) continue;
    notices.warn("Nothing reads the column {}, in {}. {}", dump_json(utf8_prefix(name, 60)), table.describe(tally),
                 advice);
  }
}

std::vector<Table::Column> encoder_columns(const Config& config) {
  std::vector<Table::Column> columns = configured_columns(config);
  for (const Table::Column& column : token_columns()) columns.push_back(column);
  columns.push_back({kSegments, true});
  return columns;
}

RowEncoder choose_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices) {
  if (is_tokenised(recipe.config(), table, /*answered=*/true, notices))
    return token_encoder(recipe, table, rows, notices);
  if (is_segmented(recipe.config(), table, /*answered=*/true)) return segment_encoder(recipe, table, rows, notices);
  if (recipe.config().prompt.chat) return chat_encoder(recipe, table, rows, notices);
  return text_encoder(recipe, table, rows, notices);
}

RowEncoder choose_prompt_encoder(const Recipe& recipe, Table& table, Notices& notices) {
  if (is_tokenised(recipe.config(), table, /*answered=*/false, notices)) return token_prompt_encoder(table);
  if (is_segmented(recipe.config(), table, /*answered=*/false)) return segment_prompt_encoder(recipe, table);
  return recipe.config().prompt.chat ? chat_prompt_encoder(recipe, table) : text_prompt_encoder(recipe, table, notices);
}

}  // namespace finetune
