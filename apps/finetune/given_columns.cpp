#include "given_columns.h"

#include "base/error.h"
#include "base/strings.h"
#include "text/prompt_template.h"

namespace finetune {
namespace {

// As a file's header would supply it, whatever the case.
bool supplies(const std::string& name, const std::string& column) {
  return Table({{column}}).count_known(std::vector{name}) > 0;
}

// Those of the templates for the prompt and the system prompt, or else the one column that holds the prompt.
std::vector<std::string> all_prompt_columns(const Prompter& prompter) {
  const Config& config = prompter.recipe().config();
  return config.prompt.is_templated() ? prompt_columns(config) : prompter.needed_columns();
}

std::vector<std::string> system_columns(const Config& config) {
  const std::optional<ChatConfig>& chat = config.prompt.chat;
  return chat && chat->system ? PromptTemplate(chat->system, std::nullopt, "").columns() : std::vector<std::string>();
}

}  // namespace

GivenColumns::GivenColumns(const Options& options, const Prompter& prompter)
    : options_(options), prompter_(prompter), left_(prompter.needed_columns()) {
  const Config& config = prompter.recipe().config();
  std::vector<std::string> known = all_prompt_columns(prompter);
  for (const std::string& column : system_columns(config)) {
    known.push_back(column);
    if (!options.system_prompt && std::ranges::count(left_, column) == 0) left_.push_back(column);
  }
  if (config.prompt.chat) known.insert(known.end(), {"system", "tools", "history"});
  for (const auto& [name, text] : options.columns) {
    const auto is_supplied = [&given = name](const std::string& column) { return supplies(given, column); };
    if (std::ranges::none_of(known, is_supplied))
      throw ConfigError("--column: the prompt has no column {}. Choose from: {}.", excerpt(name),
                        printable(join(known)));
    std::erase_if(left_, is_supplied);
  }

  const bool has_text = !options.prompts.empty() || options.columns.empty();
  if (left_.size() == (has_text ? 1 : 0)) return;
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
  for (const std::string& column : all_prompt_columns(prompter_)) {  // one that the template can do without is empty
    if (std::ranges::none_of(options_.columns, [&](const auto& cell) { return supplies(cell.first, column); }))
      cells[column] = "";
  }
  if (left_.empty()) return {prompter_.from_cells(cells, "--column")};
  std::vector<TokenIds> prompts;
  for (const std::string& text : options_.prompts) {
    cells[left_.front()] = text;
    prompts.push_back(prompter_.from_cells(cells, "--column"));
  }
  return prompts;
}

}  // namespace finetune
