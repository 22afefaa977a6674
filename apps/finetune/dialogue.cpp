#include "dialogue.h"

#include "base/strings.h"
#include "base/unicode.h"

namespace finetune {

Dialogue::Dialogue(const Options& options, const Prompter& prompter)
    : prompter_(prompter),
      has_history_(prompter.recipe().config().prompt.chat && !prompter.recipe().config().classifies()) {
  if ((options.system_prompt || options.tools_file) && !prompter.recipe().config().prompt.chat) {
    throw ConfigError("--system and --tools are for a run that was trained with prompt.chat. Leave them out.");
  }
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

}  // namespace finetune
