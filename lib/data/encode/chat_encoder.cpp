#include "data/encode/chat_rows.h"
#include "data/encode/feedback.h"
#include "data/encode/raw_rows.h"

namespace finetune {
namespace {

static_assert(EncodedChat::kIgnored == kNoLabel);

// Whether the column only describes a row, or says where it came from.
bool is_bookkeeping(const std::string& name) {
  constexpr std::array kOrigins = {"id", "idx", "index", "uuid", "split", "source", "dataset", "__index_level_0__"};
  constexpr std::array kTraits = {"category", "language", "lang", "model", "meta", "metadata", "parallel_tool_calls"};
  const bool is_score = name == "score" || name.starts_with("score_") || name.ends_with("_score");
  return is_score || name.ends_with("_id") ||
         std::ranges::count(kOrigins, name) + std::ranges::count(kTraits, name) > 0;
}

// An unread column is an error if its name is known to hold part of a conversation. Any other gets a warning.
void check_other_columns(const RawRows& raw, const ChatRows& chat) {
  const Table& table = raw.table;
  constexpr std::string_view kAdvice = "If the model should see it, move its text into the conversation.";
  raw.refuse_unread_if([](const std::string& name) { return name == "system_prompt"; }, kAdvice);
  for (const Table::Column& column : table.columns()) {
    if (chat.reads(column.name) || (column.name != "history" && column.name != "completion")) continue;
    const Rows rows = filtered(ascending(table.size()), [&](int64_t row) {
      const std::string_view text = table.cell(row, column.name).text;
      return !text.empty() && text != "[]";
    });
    if (!rows.empty()) raw.refuse_unread(column.name, {std::ssize(rows), rows[0]}, kAdvice);
  }
  // With templates, the config has already chosen the columns.
  if (chat.is_exchange() || raw.config().preprocessing.ignore_unread_columns) return;
  for (const auto& [name, rows] : table.unread()) {
    const std::string word = ascii_lower(trim(name));
    if (is_bookkeeping(word) || std::ranges::count(kRejectedNames, word) > 0) continue;  // a pair has its own note
    raw.notices.warn("Nothing reads the column {}, in {}. {}", chat::quoted_name(name), table.describe(rows), kAdvice);
  }
}

// The spans of the turns' contents among the first `prompt` tokens. Content that the template rewrites is not found, so
// it is never cut.
CellTokens find_contents(const Tokenizer& tokenizer, const std::string& text, const Conversation& conversation,
                         size_t prompt) {
  std::string searched = text;  // a short content could also be found within a picture's text
  for (const std::string& picture : conversation.picture_texts.texts)
    replace_all(searched, picture, std::string(picture.size(), '\0'));
  std::vector<Span> places;
  size_t from = 0;
  for (const OrderedJson& turn : conversation.messages) {
    if (!turn["content"].is_string()) continue;
    for (const OrderedJson& part : parts_of_content(turn["content"].get_ref<const std::string&>())) {
      const std::string content(trim(part.value("text", "")));
      const size_t begin = searched.find(content, from);
      if (content.empty() || begin == std::string::npos) continue;
      places.push_back({begin, begin + content.size()});
      // Some templates move the system prompt to the last question.
      if (turn["role"] != "system") from = places.back().end;
    }
  }
  CellTokens cells = find_cell_tokens(tokenizer, text, places);
  std::erase_if(cells, [&](const Span& cell) { return cell.end > prompt; });
  return cells;
}

bool is_label(int32_t label) { return label != kNoLabel; }

size_t prompt_length(const Encoded& row) { return std::ranges::find_if(row.labels, is_label) - row.labels.begin(); }

// Cuts the end off a long conversation. If the cut would split a short answer and an earlier answer remains, the whole
// short answer is removed.
void cut_last_turns(Encoded& row, size_t max_length) {
  const std::vector<int32_t>& labels = row.labels;
  if (labels.size() <= max_length) return;
  size_t begin = max_length;
  size_t end = max_length;
  while (end < labels.size() && is_label(labels[end])) ++end;
  while (end > max_length && begin > 0 && is_label(labels[begin - 1])) --begin;
  row.cut_to(end - begin <= max_length / 2 && begin > prompt_length(row) ? begin : max_length);
}

bool answers_nothing(const Conversation& conversation) {
  return std::none_of(conversation.messages.begin(), conversation.messages.end(), [](const OrderedJson& turn) {
    if (turn["role"] != "assistant" || turn.value("weight", OrderedJson()) == 0) return false;
    return turn["content"] != OrderedJson("") || turn.contains("tool_calls") || turn.contains("reasoning_content");
  });
}

// Finding a row's folder asks the file system, which a row of text alone need not do.
fs::path picture_folder(const Conversation& conversation, const ChatRows& source, int64_t row) {
  return conversation.pictures.empty() ? fs::path() : source.folder(row);
}

// Reads the conversation's pictures, and encodes it whole.
Encoded encode_whole(const Recipe& recipe, Conversation& conversation, const ChatRows& source, int64_t index) {
  const RowPictures pictures(recipe, conversation.pictures, picture_folder(conversation, source, index));
  conversation.picture_texts = pictures.in_chat();
  auto [input_ids, labels, remarks] = recipe.chat_template().encode(conversation, recipe.tokenizer());
  Encoded row{.input_ids = std::move(input_ids),
              .labels = std::move(labels),
              .dropped = answers_nothing(conversation) ? kEmptyAnswer : "",
              .remarks = std::move(remarks)};
  pictures.place(row);
  return row;
}

// Encodes a conversation or a pair. The target runs from the first label on, and counts as at least `target` tokens.
Encoded encode_answered(const Recipe& recipe, std::vector<Conversation>& conversations, size_t target,
                        const ChatRows& source, int64_t index) {
  const ChatTemplate& chat = recipe.chat_template();
  std::vector<Encoded> rows;
  for (Conversation& conversation : conversations) {
    rows.push_back(encode_whole(recipe, conversation, source, index));
    target = std::max(target, rows.back().labels.size() - prompt_length(rows.back()));
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    if (const size_t prompt = prompt_length(rows[i]); prompt + target > recipe.max_length()) {
      const CellTokens cells =
          find_contents(recipe.tokenizer(), chat.render(conversations[i]), conversations[i], prompt);
      cut_cells(rows[i], cells, excess_tokens(prompt, cells, target, recipe.max_length()));
    }
    cut_last_turns(rows[i], recipe.max_length());
  }
  return Encoded::of(std::move(rows));
}

// Every prompt leaves space for the longest label, so that a truncated prompt's length does not reveal its label.
size_t longest_label(const RawRows& raw, const ChatRows& chat) {
  const Recipe& recipe = raw.recipe;
  std::map<std::string, int64_t> first_rows;
  for (const int64_t row : raw.rows) first_rows.try_emplace(chat.label(row), row);
  const RowEncoder whole = [&](int64_t row) { return encode_whole(recipe, chat.answered(row).front(), chat, row); };
  size_t longest = 0;
  for (const auto& [label, row] : first_rows) {
    const Encoded encoded = encode_row(whole, raw.table, row, recipe.model());
    longest = std::max(longest, encoded.labels.size() - prompt_length(encoded));
  }
  return longest;
}

bool first_cell_holds_turns(const Table& table, const std::string& column) {
  for (int64_t row = 0; row < table.size(); ++row) {
    if (const Cell cell = table.cell(row, column); !cell.missing()) return holds_turns(cell.text);
  }
  return false;
}

void warn_of_json_text(const std::string& column, Notices& notices) {
  notices.warn(R"(The column "{}" looks like a conversation, but is used as JSON text. For a chat template, set )"
               "prompt.chat.column, and prompt.chat.completion_column if the answer is apart.",
               column);
}

}  // namespace

bool has_chat_template(const ModelText& model) try {
  const ChatTemplate own(model.folder);
  return true;
} catch (const InputError&) {
  return false;
}

std::optional<ChatConfig> implied_chat(const Recipe& recipe, const Table& table, Notices& notices) {
  const Config& config = recipe.config();
  if (!config.prompt.needs_features() || !config.output_feature) return std::nullopt;
  std::vector<std::string> both = prompt_columns(config);
  both.push_back(config.output_feature->column);
  auto columns = filtered(both, [&](const std::string& column) { return first_cell_holds_turns(table, column); });
  // Beside messages, a label or one side of a pair may be plain text.
  const size_t least = config.trainer.objective().supervised() && !config.classifies() ? 2 : 1;
  if (columns.size() >= least && config.prompt.empty() &&
      (config.parent_template() || has_chat_template(recipe.model()))) {
    notices.note("'{}' and '{}' hold messages, so they go through the chat template.", both[0], both[1]);
    return ChatConfig{.column = both[0], .completion_column = both[1], .template_file = config.parent_template()};
  }
  std::erase(columns, both.back());  // the encoder refuses such answers
  for (const std::string& column : columns) warn_of_json_text(column, notices);
  return std::nullopt;
}

RowEncoder chat_encoder(const RawRows& raw) {
  const Recipe& recipe = raw.recipe;
  const ChatRows chat(raw, raw.answered());
  if (const std::optional<size_t> longest = raw.longest_prompt) {
    return [&recipe, chat, longest](int64_t row) {
      Conversation conversation = chat.prompt(row);
      const fs::path folder = picture_folder(conversation, chat, row);
      Encoded prompt = encode_chat_prompt(recipe, std::move(conversation), *longest, folder);
      if (chat.lacks_input(row)) prompt.dropped = kNoInput;
      return prompt;
    };
  }
  chat.drop_incomplete(raw);
  check_other_columns(raw, chat);
  for (const std::string& column : chat.is_exchange() ? prompt_columns(recipe.config()) : std::vector<std::string>()) {
    if (first_cell_holds_turns(raw.table, column)) warn_of_json_text(column, raw.notices);
  }
  recipe.tokenizer();  // a missing tokenizer fails here, so that the error names no row
  const size_t least_target = recipe.config().classifies() ? longest_label(raw, chat) : 0;
  return [&recipe, chat, least_target](int64_t row) {
    std::vector<Conversation> conversations = chat.answered(row);
    Encoded result = encode_answered(recipe, conversations, least_target, chat, row);
    if (conversations.size() > 1 && !share_prompt(conversations[0], conversations[1]))
      result.dropped = "whose chosen and rejected answers follow different prompts";
    if (chat.lacks_input(row)) result.dropped = kNoInput;
    result.text = chat.label(row);
    return result;
  };
}

Encoded encode_chat_prompt(const Recipe& recipe, Conversation conversation, size_t longest, const fs::path& folder) {
  const RowPictures pictures(recipe, conversation.pictures, folder);
  conversation.picture_texts = pictures.in_chat();
  const std::string text = recipe.chat_template().render_prompt(conversation);
  Encoded prompt{recipe.tokenizer().encode(text, Tokenizer::Specials::Omit)};
  pictures.place(prompt);
  if (const size_t size = prompt.input_ids.size(); size > longest)
    cut_cells(prompt, find_contents(recipe.tokenizer(), text, conversation, size), size - longest);
  return prompt;
}

}  // namespace finetune
