#pragma once

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/encoder.h"
#include "data/lists.h"

namespace finetune {

// The rows for which an encoder is being made, with the checks and repairs that every kind of row needs.
// An encoder outlives this object, and may keep only `recipe` and `table`.
struct RawRows {
  const Recipe& recipe;
  Table& table;
  Rows& rows;
  Notices& notices;
  std::optional<size_t> longest_prompt;  // set if only prompts are wanted, as for choose_prompt_encoder

  const Config& config() const { return recipe.config(); }
  bool answered() const { return !longest_prompt; }

  Rows without(const std::string& column) const;
  // Removes the rows whose cell is missing, with a warning. With `blank_too`, white space counts as missing.
  void drop_missing(const std::string& column, bool blank_too = false) const;
  // Fills the feature's missing cells, or removes their rows, as its missing_value_strategy says.
  void handle_missing(const FeatureConfig& feature) const;
  void note_empty_fields(const PromptTemplate& prompt, std::string_view advice = "") const;

  // An InputError for a column that belongs in the rows but is not read, unless preprocessing.ignore_unread_columns.
  void refuse_unread(const std::string& name, const Table::Tally& tally, std::string_view advice) const;
  // The same for each unread column whose name, in lower case, `matters`.
  void refuse_unread_if(bool (*matters)(const std::string&), std::string_view advice) const;
};

// An InputError if a text that would be learned is a list of turns, unless preprocessing.allow_turns_as_text.
void refuse_turns_as_text(const Config& config, std::string_view text, const std::string& column);

// The kinds of row. Each `_encoder` checks that the table has its columns, and handles missing cells.

std::vector<Table::Column> text_columns(const Config& config);
RowEncoder text_encoder(const RawRows& raw);

std::vector<Table::Column> chat_columns(const Config& config);
RowEncoder chat_encoder(const RawRows& raw);
// The paths of the conversation's pictures start at `folder`.
Encoded encode_chat_prompt(const Recipe& recipe, Conversation conversation, size_t longest,
                           const fs::path& folder = {});

constexpr const char* kSegments = "segments";
constexpr const char* kChosenIds = "chosen_ids";  // TRL's tokenised pairs have these two, and prompt_ids
constexpr const char* kRejectedIds = "rejected_ids";
std::vector<Table::Column> token_columns();
RowEncoder token_encoder(const RawRows& raw);
RowEncoder token_pair_encoder(const RawRows& raw);
RowEncoder segment_encoder(const RawRows& raw);
RowEncoder document_encoder(const RawRows& raw);

// How a long row is truncated, in training and in prediction. The template's own text stays, and the target keeps up to
// half of the row. The prompt's longest cells lose their middles, since a long text often ends with its question.
// The spans of a row's tokens that may be cut, in order.
using CellTokens = std::vector<Span>;

// `cells` are byte ranges of `text`. A token that has any of the template's own text belongs to no cell.
CellTokens find_cell_tokens(const Tokenizer& tokenizer, std::string_view text, std::vector<Span> cells);

// How many tokens a prompt must lose to fit beside a target of that length.
size_t excess_tokens(size_t prompt, const CellTokens& cells, size_t target, size_t max_length);

enum class Cut { Middle, End };

// Removes up to `count` tokens from the longest cells. Returns the spans that are left.
CellTokens cut_cells(Encoded& row, CellTokens cells, size_t count, Cut where = Cut::Middle);

// The longest answer's length. Both answers of a pair get the same truncated prompt.
size_t longest_of(const std::vector<Encoded>& answers);

// One example for each answer: the prompt, then the answer as labels. What does not fit is cut from the answer's end.
Encoded join_answers(const Encoded& prompt, std::vector<Encoded> answers, size_t max_length);

// The longest prompt that leaves space in the context for a short answer.
size_t longest_prompt_to_answer(const Recipe& recipe);

}  // namespace finetune
