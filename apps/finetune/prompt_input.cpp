#include "prompt_input.h"

#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "data/encode/picture_rows.h"
#include "text/prompt_template.h"

namespace finetune {

namespace {

// Matches names as a file's header is matched, ignoring case.
bool supplies(const std::string& name, const std::string& column) {
  return Table({{column}}).count_known(std::vector{name}) > 0;
}

// The columns of the prompt's templates, or else the one column that holds the prompt.
std::vector<std::string> all_prompt_columns(const Prompter& prompter) {
  const Config& config = prompter.recipe().config();
  return config.prompt.is_templated() ? prompt_columns(config) : prompter.needed_columns();
}

std::vector<std::string> system_columns(const Config& config) {
  const std::optional<ChatConfig>& chat = config.prompt.chat;
  return chat && chat->system ? PromptTemplate(chat->system, std::nullopt, "").columns() : std::vector<std::string>();
}

}  // namespace

Dialogue::Dialogue(const Options& options, const Prompter& prompter)
    : prompter_(prompter),
      has_history_(prompter.recipe().config().prompt.chat && !prompter.recipe().config().classifies()) {
  if ((options.system_prompt || options.tools_file) && !prompter.recipe().config().prompt.chat) {
    throw ConfigError("--system and --tools are for a run that was trained with prompt.chat. Leave them out.");
  }
  if (!options.images.empty()) settings_.images = options.images;
  for (const std::string& path : options.images) prompter.recipe().pictures().add(path, {});  // the plan needs them
  if (options.system_prompt) settings_.system = unicode::repaired(*options.system_prompt);
  if (!options.tools_file) return;
  const std::string tools = read_file(*options.tools_file, 4, "a list of tools");
  if (!parse_json(tools, *options.tools_file).is_array()) {
    throw InputError(R"({}: the tools are not a list. Write them as [{{"type": "function", ...}}].)",
                     *options.tools_file);
  }
  settings_.tools = OrderedJson::parse(tools);  // templates print keys in their order
}

TokenIds Dialogue::encode(const OrderedJson& turns) const {
  ChatCells cells = settings_;
  cells.turns = turns;
  return prompter_.from_conversation(cells);
}

TokenIds Dialogue::alone(const std::string& text) const {
  return encode(OrderedJson::array({{{"role", "user"}, {"content", unicode::repaired(text)}}}));
}

std::optional<TokenIds> Dialogue::go_on(const std::string& line, int64_t longest_prompt) {
  constexpr std::string_view kTool = "/tool ";
  const bool clears = has_history_ && trim(line) == "/clear";
  if (clears || !has_history_) turns_.clear();
  if (clears || line.empty()) return std::nullopt;
  const bool of_tool = has_history_ && line.starts_with(kTool);
  turns_.push_back(
      {{"role", of_tool ? "tool" : "user"}, {"content", unicode::repaired(line.substr(of_tool ? kTool.size() : 0))}});
  try {
    for (TokenIds ids = encode(turns_);; ids = encode(turns_)) {
      if (std::ssize(ids) <= longest_prompt) return ids;
      const auto next = std::find_if(turns_.begin() + 1, turns_.end(),
                                     [](const OrderedJson& turn) { return turn["role"] == "user"; });
      if (next == turns_.end())
        throw InputError("it has {} tokens, and may have {}. Shorten it.", ids.size(), longest_prompt);
      turns_.erase(turns_.begin(), next);
      log::note("the conversation no longer fits, so its first exchange is forgotten.");
    }
  } catch (const InputError& error) {
    turns_.erase(turns_.size() - 1);
    log::warning("this line is not answered: {}", error.what());
    return std::nullopt;
  }
}

void Dialogue::add_answer(const std::string& text) { turns_.push_back({{"role", "assistant"}, {"content", text}}); }

GivenColumns::GivenColumns(const Options& options, const Prompter& prompter)
    : options_(options), prompter_(prompter), left_(prompter.needed_columns()) {
  const Config& config = prompter.recipe().config();
  std::vector<std::string> known = all_prompt_columns(prompter);
  for (const std::string& column : system_columns(config)) {
    known.push_back(column);
    if (!options.system_prompt && std::ranges::count(left_, column) == 0) left_.push_back(column);
  }
  if (config.prompt.chat) known.insert(known.end(), {"system", "tools", "history"});
  extend(known, transformed(picture_columns(config), &Table::Column::name));
  for (const auto& [name, text] : options.columns) {
    const auto is_supplied = [&given = name](const std::string& column) { return supplies(given, column); };
    if (std::ranges::none_of(known, is_supplied))
      throw ConfigError("--column: the prompt has no column {}. Choose from: {}.", excerpt(name),
                        printable(join(known)));
    std::erase_if(left_, is_supplied);
  }

  const bool has_text = !options.prompts.empty() || options.columns.empty();
  if (left_.size() == (has_text ? 1 : 0) || prompter.needed_columns().empty()) return;
  if (left_.empty()) throw ConfigError("--prompt: --column has filled every column of the prompt. Remove one of them.");
  std::vector<std::string> flags;
  for (const std::string& column : left_) flags.push_back("--column " + shell_word(column + "=TEXT"));
  throw ConfigError(
      "this run's prompt is made of several columns, and one text cannot fill them. Give each its text, which may be "
      "empty: {}. Or pass --dataset.",
      printable(join(flags, " ")));
}

std::vector<TokenIds> GivenColumns::prompts() const {
  OrderedJson cells(options_.columns);
  OrderedJson images = options_.images;
  for (const std::string& column : all_prompt_columns(prompter_)) {  // an optional column is left empty
    if (std::ranges::none_of(options_.columns, [&](const auto& cell) { return supplies(cell.first, column); }))
      cells[column] = "";
  }
  for (const Table::Column& column : picture_columns(prompter_.recipe().config())) {
    if (cells.contains(column.name) || (images.empty() && !prompter_.recipe().config().prompt.names_images())) continue;
    cells[column.name] = std::exchange(images, OrderedJson::array());
  }
  if (!images.empty()) throw ConfigError("--image: the prompt has no column left for a picture. Leave the flag out.");
  if (left_.empty()) return {prompter_.from_cells(cells, "--column")};
  std::vector<TokenIds> prompts;
  for (const std::string& text : options_.prompts) {
    cells[left_.front()] = text;
    prompts.push_back(prompter_.from_cells(cells, "--column"));
  }
  return prompts;
}

}  // namespace finetune
