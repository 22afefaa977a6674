#pragma once

#include <exception>
#include <functional>

#include "data/dataset.h"
#include "data/notices.h"
#include "data/read/table.h"
#include "text/chat.h"
#include "text/prompt_template.h"

// From a table's rows to tokens. A row is a prompt with a target, a conversation, a document, labelled segments of
// text, or token ids.
namespace finetune {

using TokenIds = std::vector<int32_t>;

// One row's tokens. Training drops a row that has no label after its first position.
struct Encoded {
  TokenIds input_ids;
  TokenIds labels;
  bool prompt_cut = false;
  bool target_cut = false;
  std::string_view dropped;  // why training must not use the row, in words that follow "Dropped 3 rows"
  std::vector<Remark> remarks;
  Role role = Role::Answer;
  std::string text;           // as in Tag
  std::vector<Encoded> rest;  // the row's further examples: a pair's rejected answer, or more of a document
  Pictures pictures;          // that the ids refer to

  // The first example, with the others in `rest`.
  static Encoded of(std::vector<Encoded> examples);
  // Keeps the first `length` tokens. A row with pictures ends at the last label among those, so no picture is cut.
  void cut_to(size_t length);
};

constexpr std::string_view kNoInput = "with no input";
constexpr std::string_view kEmptyAnswer = "with an empty answer";

// Safe to call from many threads. The caller adds the file and line to an InputError.
using RowEncoder = std::function<Encoded(int64_t row)>;

// The config, tokenizer and chat template. Rows that are already tokenised need no tokenizer, so a missing one is an
// error only when tokenizer() is called.
class Recipe {
 public:
  Recipe(const Config& config, const ModelText& model);

  const Config& config() const { return config_; }
  const ModelText& model() const { return model_; }
  int64_t context() const { return config_.stretched(model_.context_length); }
  size_t max_length() const { return static_cast<size_t>(config_.max_length(model_.context_length)); }
  bool has_tokenizer() const { return tokenizer_ != nullptr; }
  const Tokenizer& tokenizer() const;
  const ChatTemplate& chat_template() const { return *chat_template_; }
  PictureSet& pictures() const { return *model_.pictures; }
  std::string fingerprint() const;

 private:
  const Config& config_;
  const ModelText& model_;
  std::unique_ptr<const Tokenizer> tokenizer_;
  std::exception_ptr tokenizer_failure_;
  std::unique_ptr<const ChatTemplate> chat_template_;
};

// Gives a row one BOS and one EOS, whether or not its text has its own.
class Markers {
 public:
  // A tokenizer without an EOS is an InputError.
  explicit Markers(const Recipe& recipe);

  int32_t eos() const { return eos_; }
  bool has_opening() const { return !opening_.empty(); }
  // The ids after exactly one BOS, if the tokenizer adds a BOS.
  Encoded opened(std::span<const int32_t> ids) const;
  // The ids without a final EOS, and without any white space after that EOS.
  TokenIds without_eos(TokenIds ids) const;

 private:
  const Tokenizer& tokenizer_;
  int32_t eos_ = 0;
  TokenIds opening_;
};

// prompt.template or the input column; in a chat, the user's turn. The config must have one of the three.
PromptTemplate prompt_template(const Config& config);
std::vector<std::string> prompt_columns(const Config& config);

// Whether the model has a chat template that can be loaded.
bool has_chat_template(const ModelText& model);
// If the input and output features hold messages, as in TRL's layout, the chat settings that train on them.
std::optional<ChatConfig> implied_chat(const Recipe& recipe, const Table& table, Notices& notices);

// Every column that a row of any kind may use.
std::vector<Table::Column> encoder_columns(const Config& config);
// The encoder for the kind of row that the table holds. Checks the columns, fills missing cells, and removes unusable
// rows from `rows`.
RowEncoder choose_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices);
// An encoder of only the prompt: what comes before the last answer, which rows may lack. Drops no row, and truncates a
// prompt's cells to fit `longest` tokens.
RowEncoder choose_prompt_encoder(const Recipe& recipe, Table& table, size_t longest, Notices& notices);

// Calls the encoder, checks the ids against the vocabulary, and adds the row's file and line to any InputError.
Encoded encode_row(const RowEncoder& encoder, const Table& table, int64_t row, const ModelText& model);

// Turns rows into examples on all usable cores, and counts the rows that are dropped or truncated.
class Tokenising {
 public:
  // Calls choose_encoder, which may remove some of `rows`.
  Tokenising(const Recipe& recipe, Table& table, Rows& rows, Notices& notices);

  // A hash of the cells that make the row, whatever their columns are called.
  uint64_t hash_of(int64_t row) const;
  NumberedExamples run(const Rows& rows);
  // Warns about the rows of all calls to run() so far.
  void report(Notices& notices) const;

 private:
  // Counts the row's problems, and returns whether it is kept. Each of its examples must have something to learn.
  bool count(int64_t row, const Encoded& encoded);

  const Recipe& recipe_;
  const Table& table_;
  RowEncoder encoder_;
  size_t own_columns_;  // the encoders read this many of the table's first columns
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
