#include "starter/layout.h"

#include <algorithm>

#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "data/read/table.h"

namespace finetune {
namespace {

using Surveyed = std::vector<const ColumnSurvey*>;

constexpr size_t kMostListedLabels = 20;

OrderedJson feature(const std::string& name) { return OrderedJson::array({{{"name", name}}}); }

std::string quoted_names(const Surveyed& columns) {
  std::vector<std::string> names;
  for (const ColumnSurvey* column : columns) names.push_back(excerpt(column->name));
  return join(names);
}

std::string literal(std::string_view text) {
  std::string doubled;
  for (const char letter : text) doubled.append(letter == '{' || letter == '}' ? 2 : 1, letter);
  return doubled;
}

// It describes a row, or the chat template reads it, so it is neither prompt nor answer.
bool is_bookkeeping(const ColumnSurvey& column) {
  static const Regex kNames = Regex::for_searching(
      "^(?:(?:.*[_ ])?(?:id|idx|index|uuid|url|date|time|timestamp)|unnamed.*|__.*|split|source|dataset|license|meta|"
      "metadata|created_at|input_ids|labels|attention_mask|.*_mask|.*_masks|.*_ids|system|history|tools)$");
  return kNames.is_found_in(ascii_lower(trim(column.name)));
}

class LayoutGuesser {
 public:
  LayoutGuesser(const DataSurvey& data, const LayoutOptions& options) : data_(data), options_(options) {}

  RowLayout guess() && {
    const ColumnSurvey* chosen = data_.find({"chosen", "chosen_response", "response_chosen"});
    const ColumnSurvey* rejected = data_.find({"rejected", "rejected_response", "response_rejected"});
    if (options_.target) target_ = &named_target(*options_.target);
    if (target_ == nullptr && rejected != nullptr) target_ = chosen;
    if (target_ != nullptr && target_ == chosen && rejected != nullptr) compare_with(*rejected);
    if (target_ == nullptr) find_verdicts();

    const Surveyed turns = unused([](const ColumnSurvey& column) { return column.turns; });
    const Surveyed texts = unused([](const ColumnSurvey& column) { return !is_bookkeeping(column); });
    if (data_.documents) {
      documents("text", "Each .txt or .md file is a document, which is learned whole.");
    } else if (!turns.empty() || (target_ != nullptr && target_->turns && texts.empty())) {
      conversations(turns);
    } else if (data_.find({"segments"}) != nullptr) {
      documents("text", "The rows are labelled segments of text.");
    } else if (texts.empty() && target_ == nullptr) {
      tokenised();
    } else {
      columns(texts);
    }
    return std::move(layout_);
  }

 private:
  template <typename Predicate>
  Surveyed unused(const Predicate& holds) const {
    Surveyed found;
    for (const ColumnSurvey& column : data_.columns) {
      if (&column != target_ && &column != rival_ && holds(column)) found.push_back(&column);
    }
    return found;
  }

  template <typename... Args>
  void say(fmt::format_string<Args...> format, Args&&... args) {
    layout_.guesses.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  std::string all_names() const {
    Surveyed all;
    for (const ColumnSurvey& column : data_.columns) all.push_back(&column);
    return quoted_names(all);
  }

  const ColumnSurvey& named_target(const std::string& name) const {
    const auto exact = std::ranges::find(data_.columns, name, &ColumnSurvey::name);
    if (exact != data_.columns.end()) return *exact;
    if (const ColumnSurvey* loose = data_.find({ascii_lower(trim(name))})) return *loose;
    throw InputError("{}: no column {} with anything in it, which --target names. Choose from {}.", data_.name,
                     excerpt(name), all_names());
  }

  void compare_with(const ColumnSurvey& rejected) {
    rival_ = &rejected;
    layout_.keys["trainer"] = {{"type", "dpo"}, {"rejected_column", rejected.name}};
    say("The rows are preference pairs: {} is better than {}.", excerpt(target_->name), excerpt(rejected.name));
  }

  // TRL's unpaired preferences.
  void find_verdicts() {
    const ColumnSurvey* answer = data_.find({"completion"});
    const ColumnSurvey* verdict = data_.find({"label"});
    if (answer == nullptr || verdict == nullptr || !verdict->holds_truths()) return;
    target_ = answer;
    rival_ = verdict;
    layout_.keys["trainer"] = {{"type", "kto"}, {"label_column", verdict->name}};
    say("{} says whether each answer is good.", excerpt(verdict->name));
  }

  void documents(const std::string& column, std::string guess) {
    layout_.keys["prompt"]["text"]["column"] = column;
    layout_.guesses.push_back(std::move(guess));
  }

  void tokenised() {
    if (data_.find({"chosen_ids"}) != nullptr) {
      layout_.keys = {{"input_features", feature("prompt")},
                      {"output_features", feature("chosen")},
                      {"trainer", {{"type", "dpo"}}}};
      return say("The rows are preference pairs that are already tokenised.");
    }
    if (data_.find({"input_ids"}) != nullptr) return documents("input_ids", "The rows are already tokenised.");
    throw InputError(
        "{}: none of its columns, {}, looks like a prompt or an answer. Name the answer with --target COLUMN.",
        data_.name, all_names());
  }

  void conversations(const Surveyed& turns) {
    const ColumnSurvey* whole = data_.find({"messages", "conversations", "prompt"});
    if (whole == nullptr || !whole->turns || whole == target_) whole = turns.empty() ? nullptr : turns.front();
    if (target_ == nullptr && whole == data_.find({"prompt"}))
      target_ = data_.find({"completion", "response", "output"});
    // Without one, the prompt is implicit in a pair of whole conversations.
    OrderedJson& chat = layout_.keys["prompt"]["chat"] = {{"column", whole != nullptr ? whole->name : "messages"}};
    if (target_ == nullptr)
      return say("{} holds conversations, of which the assistant's turns are learned.", quoted_names({whole}));
    if (classifies()) {
      layout_.keys["output_features"] = OrderedJson::array({{{"name", target_->name}, {"type", "category"}}});
    } else if (rival_ != nullptr) {
      layout_.keys["output_features"] = feature(target_->name);
    } else if (whole != nullptr) {
      chat["completion_column"] = target_->name;
    } else {
      chat["column"] = target_->name;
    }
    say("The rows are conversations, and {} is learned.", excerpt(target_->name));
  }

  bool classifies() const {
    return options_.needs_answers && target_ != nullptr && rival_ == nullptr && !target_->turns &&
           target_->holds_labels();
  }

  // By its name; or else a column of labels, or the last.
  const ColumnSurvey* choose_target(const Surveyed& texts) const {
    const ColumnSurvey* named =
        data_.find({"output", "response", "completion", "answer", "target", "summary", "translation", "label_text",
                    "label", "class", "category", "sentiment", "intent"});
    if (texts.size() < 2) return nullptr;
    if (named != nullptr || !options_.needs_answers) return named;
    const auto labels = std::find_if(texts.rbegin(), texts.rend(), std::mem_fn(&ColumnSurvey::holds_labels));
    return texts.size() == 2 && labels != texts.rend() ? *labels : texts.back();
  }

  // Columns that are named as prompts are, if there are any. Others may give the answer away.
  Surveyed choose_inputs(Surveyed texts) const {
    Surveyed inputs;
    for (const char* name :
         {"instruction", "title", "subject", "context", "passage", "prompt", "question", "query", "input"}) {
      if (const ColumnSurvey* column = data_.find({name}); std::ranges::count(texts, column) > 0)
        inputs.push_back(column);
    }
    // Alpaca's `text` is its other columns in one, answer and all.
    const ColumnSurvey* text = data_.find({"text", "body", "content"});
    if (data_.find({"instruction", "prompt"}) == nullptr && std::ranges::count(texts, text) > 0) inputs.push_back(text);
    if (!inputs.empty() && std::ranges::max(inputs, {}, &ColumnSurvey::longest)->longest * 2 >= longest_of(texts, text))
      return inputs;
    if (data_.find({"instruction", "prompt", "question"}) != nullptr && !inputs.empty()) return inputs;
    inputs = texts;
    std::erase_if(inputs, [](const ColumnSurvey* column) { return column->numbers == column->filled; });
    return inputs.empty() ? texts : inputs;
  }

  static size_t longest_of(const Surveyed& columns, const ColumnSurvey* but) {
    size_t longest = 0;
    for (const ColumnSurvey* column : columns) longest = std::max(longest, column == but ? 0 : column->longest);
    return longest;
  }

  std::string write_prompt(const Surveyed& inputs) const {
    const bool bare = options_.chats && (inputs.size() == 1 || inputs[0] == data_.find({"instruction"}));
    std::vector<std::string> lines;
    for (const ColumnSurvey* input : inputs)
      lines.push_back((bare ? "" : literal(trim(input->name)) + ": ") + template_field(input->name));
    std::string prompt = join(lines, bare ? "\n\n" : "\n");
    if (!classifies() || target_->values.size() > kMostListedLabels) return prompt;
    // First, so that all rows share it and it is computed once.
    return fmt::format("Answer with the {}, which is one of: {}.\n\n{}", literal(trim(target_->name)),
                       literal(join({target_->values.begin(), target_->values.end()})), prompt);
  }

  void columns(Surveyed texts) {
    if (target_ == nullptr) target_ = choose_target(texts);
    std::erase(texts, target_);
    if (texts.empty())
      throw InputError("{}: it has no column for the prompt, beside {}. Add one.", data_.name, quoted_names({target_}));
    if (target_ == nullptr && (options_.needs_answers || !options_.chats) && texts.size() == 1)
      return documents(texts[0]->name,
                       fmt::format("Each cell of {} is a document, which is learned whole.", quoted_names(texts)));

    const Surveyed inputs = choose_inputs(texts);
    const std::string answer = target_ != nullptr ? target_->name : "answer";
    layout_.keys.update(exchange_keys(write_prompt(inputs), inputs[0]->name, answer, options_.chats));
    if (classifies()) layout_.keys["output_features"][0]["type"] = "category";
    say("The prompt is {}{}.", quoted_names(inputs), options_.chats ? ", in the model's chat template" : "");
    if (classifies()) {
      say("The answer is {}, which has {} labels.", excerpt(answer), target_->values.size());
    } else if (target_ != nullptr && rival_ == nullptr) {
      say("The answer is {}.", excerpt(answer));
    }
    const Surveyed rest = unused([&](const ColumnSurvey& column) {
      const bool in_chat = options_.chats && (&column == data_.find({"system"}) || &column == data_.find({"history"}) ||
                                              &column == data_.find({"tools"}));
      return std::ranges::count(inputs, &column) == 0 && !in_chat;
    });
    if (!rest.empty()) say("Not used: {}.", quoted_names(rest));
  }

  const DataSurvey& data_;
  const LayoutOptions& options_;
  RowLayout layout_;
  const ColumnSurvey* target_ = nullptr;
  const ColumnSurvey* rival_ = nullptr;  // the rejected answer, or the verdict on the target
};

}  // namespace

RowLayout recognise_layout(const DataSurvey& data, const LayoutOptions& options) {
  return LayoutGuesser(data, options).guess();
}

OrderedJson exchange_keys(const std::string& prompt, const std::string& input, const std::string& target, bool chats) {
  if (chats) return {{"output_features", feature(target)}, {"prompt", {{"chat", {{"user", prompt}}}}}};
  return {{"input_features", feature(input)},
          {"output_features", feature(target)},
          {"prompt", {{"template", fmt::format("{}\n{}:\n", prompt, literal(trim(target)))}}}};
}

// Names match with _ for punctuation, which would else be read as a field's format or a path into the cell.
std::string template_field(std::string column) {
  std::ranges::replace_if(
      column, [](char letter) { return std::string_view("{}.:[]").find(letter) != std::string_view::npos; }, '_');
  return "{" + std::string(trim(column)) + "}";
}

}  // namespace finetune
