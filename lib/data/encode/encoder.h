#pragma once

#include <exception>
#include <functional>
#include <memory>

#include "config/config.h"
#include "data/dataset.h"
#include "data/notices.h"
#include "data/read/table.h"

namespace finetune {

// The kinds of row, and how each becomes tokens: a prompt with a target, a conversation, a document, labelled segments
// of text, and ids as they are.

class ChatTemplate;
class PromptTemplate;
class Tokenizer;

// A row without a label after its first position is dropped by the caller.
struct Encoded {
  std::vector<int32_t> input_ids;
  std::vector<int32_t> labels;
  bool prompt_cut = false;
  bool target_cut = false;
  std::string_view dropped;  // why training must not use it, in words that follow "Dropped 3 rows"
  std::vector<Remark> remarks;
  Role role = Role::Answer;
  std::string text;           // as in Tag
  std::vector<Encoded> rest;  // the row's further examples: a pair's rejected answer, or more of a document

  // Keeps the start.
  void cut_to(size_t length);
};

constexpr std::string_view kNoInput = "with no input";
constexpr std::string_view kEmptyAnswer = "with an empty answer";

// Safe to call from many threads. The caller adds the file and line to an InputError.
using RowEncoder = std::function<Encoded(int64_t row)>;

// What shapes tokens besides the data. Rows that are already tokenised need no tokenizer, so the lack of one is an
// error only once it is asked for.
class Recipe {
 public:
  Recipe(const Config& config, const ModelText& model);
  ~Recipe();

  const Config& config() const { return config_; }
  const ModelText& model() const { return model_; }
  int64_t context() const { return config_.stretched(model_.context_length); }
  size_t max_length() const { return static_cast<size_t>(config_.max_length(model_.context_length)); }
  bool has_tokenizer() const { return tokenizer_ != nullptr; }
  const Tokenizer& tokenizer() const;
  const ChatTemplate& chat_template() const { return *chat_template_; }
  std::string fingerprint() const;

 private:
  const Config& config_;
  const ModelText& model_;
  std::unique_ptr<const Tokenizer> tokenizer_;
  std::exception_ptr tokenizer_failure_;
  std::unique_ptr<const ChatTemplate> chat_template_;
};

// Each `_encoder` checks that the table has its columns, and deals with the missing values among `rows`.
// A `_prompt_encoder` gives only what comes before the last answer, which rows may lack, and drops no row. Where a
// prompt has cells, it is cut to `longest` tokens.

// prompt.template or the input column; in a chat, the user's turn. Only for a config that has one of those.
PromptTemplate prompt_template(const Config& config);
std::vector<std::string> prompt_columns(const Config& config);
std::vector<Table::Column> text_columns(const Config& config);
RowEncoder text_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices);
RowEncoder text_prompt_encoder(const Recipe& recipe, Table& table, size_t longest, Notices& notices);

std::vector<Table::Column> chat_columns(const Config& config);
RowEncoder chat_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices);
RowEncoder chat_prompt_encoder(const Recipe& recipe, const Table& table, size_t longest);
Encoded encode_chat_prompt(const Recipe& recipe, const Conversation& conversation, size_t longest);

RowEncoder document_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices);
RowEncoder document_prompt_encoder(const Recipe& recipe, const Table& table);

constexpr const char* kSegments = "segments";
RowEncoder segment_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices);
RowEncoder segment_prompt_encoder(const Recipe& recipe, const Table& table);

std::vector<Table::Column> token_columns();
RowEncoder token_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices);
RowEncoder token_prompt_encoder(const Table& table);

// TRL's prompt_ids, chosen_ids and rejected_ids.
constexpr const char* kChosenIds = "chosen_ids";
constexpr const char* kRejectedIds = "rejected_ids";
std::vector<Table::Column> token_pair_columns();
RowEncoder token_pair_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices);

// An InputError if rows have something in a column that should be part of them, unless the config ignores that.
void refuse_unread_column(const Recipe& recipe, const Table& table, const std::string& name, const Table::Tally& rows,
                          std::string_view advice);
// The same for each column that the table has not read, if `matters` holds for its name in lower case.
void refuse_unread_columns(const Recipe& recipe, const Table& table,
                           const std::function<bool(const std::string&)>& matters, std::string_view advice);

// An InputError if a text that is about to be learned is a list of turns, unless the config allows that.
void refuse_turns_as_text(const Config& config, std::string_view text, const std::string& column);

// One that can be used.
bool has_chat_template(const ModelText& model);

// TRL's layout: where the two features hold messages, the chat settings under which they are trained.
std::optional<ChatConfig> implied_chat(const Recipe& recipe, const Table& table, Notices& notices);

// All the columns that a row of any kind may use, and the encoder for the kind that the table holds.
std::vector<Table::Column> encoder_columns(const Config& config);
RowEncoder choose_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices);
RowEncoder choose_prompt_encoder(const Recipe& recipe, Table& table, size_t longest, Notices& notices);

// With its ids checked, and its file and line added to an error.
Encoded encode_row(const RowEncoder& encoder, const Table& table, int64_t row, const ModelText& model);

// Turns rows into examples on all usable cores, and keeps count of what it dropped, cut or could not use.
class Tokenising {
 public:
  Tokenising(const Recipe& recipe, const Table& table, RowEncoder encoder);

  // A hash of the cells that make the row, whatever their columns are called.
  uint64_t hash_of(int64_t row) const;
  NumberedExamples run(const Rows& rows);
  // For all runs so far.
  void report(Notices& notices) const;

 private:
  // Says whether the row is kept: only if each of its examples has something to learn.
  bool count(int64_t row, const Encoded& encoded);

  const Recipe& recipe_;
  const Table& table_;
  RowEncoder encoder_;
  size_t own_columns_;  // the table's first, which the encoders read
  Rows prompt_cut_;
  Rows target_cut_;
  Rows cut_away_;
  std::map<std::string_view, Rows> dropped_;  // by Encoded::dropped
  struct Count {
    Table::Tally rows;
    int64_t turns = 0;
    int64_t last_row = -1;
  };
  std::map<Remark, Count> remarks_;
};

}  // namespace finetune
