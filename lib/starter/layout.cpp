#include "starter/layout.h"

#include "data/encode/classes.h"
#include "data/encode/feedback.h"
#include "starter/picture_columns.h"

namespace finetune {
namespace {

constexpr size_t kMostListedLabels = 20;

const std::vector<std::string> kCompletionNames = {"completion", "response", "output", "answer"};
const std::vector<std::string> kConversationNames = {"messages", "conversations", "input.messages", "prompt"};

std::string text_under(const OrderedJson& keys, const char* key) {
  return keys.contains(key) && keys[key].is_string() ? keys[key].get<std::string>() : "";
}

class LayoutReader {
 public:
  LayoutReader(const DataSurvey& data, const LayoutOptions& options)
      : data_(data), options_(options), objective_(named_objective(options.trainer)) {
    if (options.choice.target) target_ = &named_column(data, *options.choice.target, "--target");
    for (const std::string& name : options.choice.inputs) {
      const ColumnSurvey* input = &named_column(data, name, "--input");
      if (is_used(input))
        throw ConfigError("--input: {} is named twice, as an input or as the target. Name it once.", excerpt(name));
      (std::ranges::count(all_pictures_, input) > 0 ? pictures_ : inputs_).push_back(input);
    }
    for (const std::string& name : options.image_columns.value_or(std::vector<std::string>())) {
      const ColumnSurvey* column = &named_column(data, name, "prompt.image_columns");
      std::erase(inputs_, column);
      if (!is_used(column)) pictures_.push_back(column);
    }
    if (std::ranges::count(all_pictures_, target_) > 0 && target_->has_pictures) {
      throw ConfigError("--target: {} holds pictures, and a model writes only text. Name it with --input.",
                        excerpt(target_->name));
    }
  }

  RowLayout read() && {
    if (!samples_answers()) find_pair();
    if (!samples_answers() && rival_ == nullptr && !is_supervised()) find_verdicts();
    const bool unnamed = target_ == nullptr && !has_named_inputs();
    if (data_.documents) {
      documents("text", "Each .txt or .md file is a document, which is learned whole.");
    } else if (unnamed && data_.has("segments")) {
      documents("text", "The rows are labelled segments of text.");
    } else if (unnamed && candidates().empty() && data_.find({"input_ids", "chosen_ids"}) != nullptr) {
      tokenised();
    } else if (const ColumnSurvey* turns = find_conversations()) {
      conversations(*turns);
      show_pictures_beside(*turns);
    } else {
      find_pictures();
      columns();
      show_pictures();
    }
    return std::move(layout_);
  }

 private:
  bool is_supervised() const { return objective_ != nullptr && objective_->supervised(); }
  bool samples_answers() const { return objective_ != nullptr && objective_->samples(); }
  bool needs_answers() const { return options_.needs_answers && !samples_answers(); }
  bool compares() const { return rival_ != nullptr && !is_supervised(); }
  bool classifies() const {
    return needs_answers() && target_ != nullptr && rival_ == nullptr && !target_->turns && target_->holds_labels();
  }
  bool is_used(const ColumnSurvey* column) const {
    return column == target_ || column == rival_ || std::ranges::count(inputs_, column) > 0 ||
           std::ranges::count(pictures_, column) > 0;
  }
  bool has_named_inputs() const { return !options_.choice.inputs.empty(); }

  Surveyed candidates() const {
    return filtered(candidates_in(data_), [&](const ColumnSurvey* column) {
      return !is_used(column) && (all_pictures_.empty() || !column->names_pictures());
    });
  }

  // Of two pictures, one may show the answer.
  void find_pictures() {
    if (has_named_inputs() || options_.image_columns) return;
    pictures_ = filtered(all_pictures_, [&](const ColumnSurvey* column) { return !is_used(column); });
    if (pictures_.size() > 1) throw UnclearColumns("several columns hold pictures");
  }

  void show_pictures() {
    if (pictures_.empty()) return;
    layout_.keys["prompt"]["image_columns"] = transformed(pictures_, &ColumnSurvey::name);
    say("The model sees the pictures in {}.", quoted_names(pictures_));
  }

  // Beside conversations, the usual columns of pictures are read with no key.
  void show_pictures_beside(const ColumnSurvey& turns) {
    const auto usual = std::ranges::find_if(
        all_pictures_, [](const ColumnSurvey* column) { return column->name == "images" || column->name == "image"; });
    if (usual != all_pictures_.end() && pictures_.empty() && !options_.image_columns)
      return say("The model sees the pictures in {}.", excerpt((*usual)->name));
    if (turns.marks_pictures) find_pictures();
    show_pictures();
  }

  // The column that the user has set under that `trainer` key, or else a column with one of the usual names.
  const ColumnSurvey* find_setting(const char* key, const std::vector<std::string>& usual) const {
    const std::string name = text_under(options_.trainer, key);
    const ColumnSurvey* found =
        name.empty() ? data_.find(usual) : &named_column(data_, name, fmt::format("trainer.{}", key));
    return is_used(found) ? nullptr : found;
  }

  // An answer whose column is not named as the chosen one: a completion, or a conversation's last turn.
  const ColumnSurvey* plain_answer() const {
    if (const ColumnSurvey* completion = data_.find(kCompletionNames)) return completion;
    const ColumnSurvey* turns = data_.find(kConversationNames);
    return turns != nullptr && turns->answers ? turns : nullptr;
  }

  template <typename... Args>
  void say(fmt::format_string<Args...> format, Args&&... args) {
    layout_.guesses.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  void find_pair() {
    const ColumnSurvey* rejected = find_setting("rejected_column", kRejectedNames);
    const ColumnSurvey* chosen = data_.find(kChosenNames);
    if (rejected == nullptr || (chosen == nullptr && rejected->holds_truths())) return;
    if (chosen == nullptr) chosen = target_ != nullptr ? target_ : plain_answer();
    if (chosen == nullptr)
      throw UnclearColumns(fmt::format("no column is clearly the answer that beats {}", excerpt(rejected->name)));
    if (target_ != nullptr && target_ != chosen) return;
    target_ = chosen;
    rival_ = rejected;
    if (!compares()) return;
    layout_.keys["trainer"] = {{"type", "dpo"}, {"rejected_column", rejected->name}};
    say("The rows are preference pairs: {} is better than {}.", excerpt(target_->name), excerpt(rejected->name));
  }

  void find_verdicts() {
    const ColumnSurvey* verdict = find_setting("label_column", {"kto_tag", "label"});
    const ColumnSurvey* answer = target_ != nullptr ? target_ : plain_answer();
    if (verdict == nullptr || answer == nullptr || !verdict->holds_truths()) return;
    const bool declared = (objective_ != nullptr && objective_->verdicts()) || verdict == data_.find({"kto_tag"});
    if (!declared && answer != plain_answer()) return;
    const std::string spelling = ascii_lower(verdict->sample);
    if (!declared && target_ == nullptr && !answer->turns && answer != data_.find({"completion"}) &&
        spelling != "true" && spelling != "false") {
      throw UnclearColumns(fmt::format("{} may be the class to learn, or may say whether {} is a good answer",
                                       excerpt(verdict->name), excerpt(answer->name)));
    }
    target_ = answer;
    rival_ = verdict;
    layout_.keys["trainer"] = {{"type", "kto"}, {"label_column", verdict->name}};
    say("{} says whether each answer is good.", excerpt(verdict->name));
  }

  void documents(const std::string& column, std::string guess) {
    layout_.keys["prompt"]["text"]["column"] = column;
    layout_.guesses.push_back(std::move(guess));
  }

  // With no column `prompt`, a pair's prompt is what its answers start with, or its prompt_ids.
  void pair_without_prompt(const std::string& chosen) {
    layout_.keys.update({{"input_features", feature("prompt")}, {"output_features", feature(chosen)}});
  }

  void tokenised() {
    if (!data_.has("chosen_ids")) return documents("input_ids", "The rows are already tokenised.");
    pair_without_prompt("chosen");
    layout_.keys["trainer"]["type"] = "dpo";
    say("The rows are preference pairs that are already tokenised.");
  }

  // The column of the turns that come before the answer, which may be the answer's own. Null if the prompt is text.
  const ColumnSurvey* find_conversations() const {
    if (!inputs_.empty()) return inputs_.size() == 1 && inputs_[0]->turns ? inputs_[0] : nullptr;
    if (target_ != nullptr && target_->asks) return target_;
    Surveyed others = candidates();
    for (const std::string& name : kConversationNames) {
      const ColumnSurvey* known = data_.find({name});
      if (known != nullptr && known->turns && !is_used(known)) return known;
    }
    const auto turns = std::ranges::find_if(others, &ColumnSurvey::asks);
    if (turns == others.end()) return nullptr;
    if (others.size() == 1 || (others.size() == 2 && !(*turns)->answers && target_ == nullptr)) return *turns;
    throw UnclearColumns("there are conversations beside other columns");
  }

  // The column of the answer to conversations that end with the user's turn.
  const ColumnSurvey* find_completion() const {
    const Surveyed others = candidates();
    if (const ColumnSurvey* named = data_.find(kCompletionNames)) return named;
    if (others.size() == 1) return others[0];
    if (others.empty()) return nullptr;
    throw UnclearColumns("the conversations end with no answer, and several columns could hold one");
  }

  void conversations(const ColumnSurvey& turns) {
    if (!is_used(&turns)) inputs_ = {&turns};
    if (target_ == nullptr && !turns.answers) target_ = find_completion();
    layout_.keys.update(chat_keys(turns.name));
    if (target_ == nullptr || target_ == &turns) {
      // Training checks that the conversations start with that prompt.
      const ColumnSurvey* prompt = data_.find({"prompt"});
      if (compares() && prompt != nullptr && !is_used(prompt) && &turns == data_.find(kChosenNames))
        layout_.keys.update({{"prompt", chat_keys(prompt->name)["prompt"]}, {"output_features", feature(turns.name)}});
      say("{} holds conversations, of which the assistant's {} learned.", excerpt(turns.name),
          compares() ? "last answer is" : "turns are");
      return;
    }
    if (classifies() || compares() || samples_answers()) {
      layout_.keys["output_features"] = feature(target_->name);
    } else {
      layout_.keys["prompt"]["chat"]["completion_column"] = target_->name;
    }
    say("The prompt is the conversation in {}.", excerpt(turns.name));
    describe_answer();
  }

  std::string write_prompt(const Surveyed& inputs, bool chats) const {
    const bool bare = chats && (inputs_.size() <= 1 || inputs_[0] == data_.find({"instruction"}));
    std::vector<std::string> lines;
    for (const ColumnSurvey* input : inputs) {
      lines.push_back((bare ? "" : literal(trim(input->name)) + ": ") +
                      (input->nested ? "{" + input->name + "}" : template_field(input->name)));
    }
    std::string prompt = join(lines, bare ? "\n\n" : "\n");
    if (!classifies() || target_->values.size() > kMostListedLabels) {
      return inputs.empty() ? fmt::format("Give the {} for this picture.", literal(trim(answer_name()))) : prompt;
    }
    // The labels come first, so that they are a prefix that all rows share.
    const std::set<std::string> labels = choose_spellings(target_->values, options_.similar_labels, target_->name);
    return fmt::format("Answer with the {}, which is one of: {}.{}{}", literal(trim(target_->name)),
                       literal(join({labels.begin(), labels.end()})), inputs.empty() ? "" : "\n\n", prompt);
  }

  void find_target() {
    const Surveyed others = candidates();
    if (!has_named_inputs() && !pictures_.empty() && others.size() <= 1) {
      target_ = others.empty() ? nullptr : answer_to_picture(*others[0]);
      if (target_ == nullptr && needs_answers()) throw UnclearColumns("it is not clear which column is the answer");
    } else if (!has_named_inputs()) {
      target_ = choose_target(data_, others);
    } else if (others.size() == 1) {
      target_ = others[0];
    } else if (!others.empty() || needs_answers()) {
      throw UnclearColumns("it is not clear which column is the answer");
    }
  }

  void columns() {
    if (target_ == nullptr) find_target();
    const Surveyed others = candidates();
    if (!pictures_.empty()) {
      if (!has_named_inputs() && !others.empty()) inputs_ = choose_inputs(others);
      return inputs_.empty() ? pictures_alone() : exchange();
    }
    if (inputs_.empty() && others.empty() && compares() && !rival_->holds_truths()) {
      pair_without_prompt(target_->name);
      return say("The prompt is what the two texts start with.");
    }
    const bool has_prompts = samples_answers() || (!needs_answers() && options_.chats);
    if (inputs_.empty() && !has_prompts && (target_ == nullptr || (others.empty() && data_.columns.size() == 1))) {
      const std::string& name = (target_ != nullptr ? target_ : others.at(0))->name;
      if (target_ == nullptr && needs_answers()) check_documents(data_, *others.at(0));
      return documents(name, fmt::format("Each cell of {} is a document, which is learned whole.", excerpt(name)));
    }
    if (inputs_.empty()) inputs_ = choose_inputs(others);
    exchange();
  }

  std::string answer_name() const { return target_ != nullptr ? target_->name : "answer"; }

  // Only a chat can have a prompt that names no column.
  void pictures_alone() {
    layout_.keys.update(exchange_keys(write_prompt({}, /*chats=*/true), "", answer_name(), /*chats=*/true));
    say("Every row has the same user's turn. Reword it to say what you want.");
    describe_answer();
    list_unused(/*chats=*/true);
  }

  void exchange() {
    const bool chats = options_.chats || (target_ != nullptr && target_->turns);
    const std::string answer = answer_name();
    layout_.keys.update(exchange_keys(write_prompt(inputs_, chats), inputs_[0]->name, answer, chats));
    const int64_t most = std::ranges::max(inputs_, {}, &ColumnSurvey::filled)->filled;
    const Surveyed always = filtered(inputs_, [&](const ColumnSurvey* input) { return input->filled == most; });
    if (always.size() < inputs_.size()) {
      const OrderedJson shorter = exchange_keys(write_prompt(always, chats), always[0]->name, answer, chats)["prompt"];
      layout_.keys["prompt"]["no_input_template"] = chats ? shorter["chat"]["user"] : shorter["template"];
    }
    say("The prompt is {}{}.", quoted_names(inputs_), chats ? ", in the model's chat template" : "");
    describe_answer();
    list_unused(chats);
  }

  void list_unused(bool chats) {
    Surveyed rest = filtered(data_.all(), [&](const ColumnSurvey* column) { return !is_used(column); });
    for (const char* name : {"system", "history", "tools"}) {
      if (chats) std::erase(rest, data_.find({name}));
    }
    if (chats && data_.has("system")) say("The column `system` is the system prompt.");
    if (!rest.empty()) say("Not used: {}.", quoted_names(rest));
  }

  void describe_answer() {
    if (classifies()) {
      layout_.keys["output_features"][0]["type"] = "category";
      say("The answer is {}, which holds labels.", excerpt(target_->name));
    } else if (target_ != nullptr && !compares()) {
      say("The answer is {}.", excerpt(target_->name));
    }
    if (!samples_answers() || target_ == nullptr || target_->numbers < target_->filled) return;
    layout_.keys["trainer"]["rewards"] = OrderedJson::array({{{"type", "number"}}});
    say("An answer is rewarded if its last number is that one.");
  }

  const DataSurvey& data_;
  const LayoutOptions& options_;
  const ObjectiveTraits* objective_;  // null unless the user has set trainer.type
  RowLayout layout_{OrderedJson::object()};
  Surveyed all_pictures_ = picture_columns_in(data_);
  Surveyed inputs_;    // of text
  Surveyed pictures_;  // the other inputs
  const ColumnSurvey* target_ = nullptr;
  const ColumnSurvey* rival_ = nullptr;  // the rejected answer, or the verdict on the target
};

}  // namespace

RowLayout recognise_layout(const DataSurvey& data, const LayoutOptions& options) {
  return LayoutReader(data, options).read();
}

const ObjectiveTraits* named_objective(const OrderedJson& trainer) {
  const auto* found = std::ranges::find(kObjectives, ascii_lower(text_under(trainer, "type")), &ObjectiveTraits::name);
  return found == kObjectives.end() ? nullptr : found;
}

OrderedJson exchange_keys(const std::string& prompt, const std::string& input, const std::string& target, bool chats) {
  if (chats) return {{"output_features", feature(target)}, {"prompt", {{"chat", {{"user", prompt}}}}}};
  return template_keys(fmt::format("{}\n{}:\n", prompt, literal(trim(target))), input, target);
}

std::string literal(std::string_view text) {
  std::string doubled;
  for (const char letter : text) doubled.append(letter == '{' || letter == '}' ? 2 : 1, letter);
  return doubled;
}

// Punctuation becomes _, which still matches the column. A template would read it as a format or a path into the cell.
std::string template_field(std::string column) {
  std::ranges::replace_if(
      column, [](char letter) { return std::string_view("{}.:[]").find(letter) != std::string_view::npos; }, '_');
  return "{" + std::string(trim(column)) + "}";
}

}  // namespace finetune
