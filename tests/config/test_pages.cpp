#include "config/settings.h"
#include "finetune/flags.h"
#include "sample.h"
#include "support/scratch.h"

namespace finetune::testing {
namespace {

// One table for each top-level section.
std::string settings_tables() {
  Config config = config_with_all_sections();
  std::string tables;
  std::string heading;
  for (const Setting& setting : settings_of(config)) {
    if (setting.key.starts_with("datasets.") && std::ranges::count(setting.key, '.') > 2)
      continue;  // the same keys as at the top level
    const size_t dot = setting.key.find('.');
    const std::string section = dot == std::string::npos ? "Top level" : setting.key.substr(0, dot);
    if (std::exchange(heading, section) != section) {
      tables += "\n### " + section + "\n\n| Key | Default | Values | Meaning |\n|---|---|---|---|\n";
    }
    const std::string name = setting.key.substr(dot + 1);
    tables += fmt::format(
        "| `{}`{} | {} | {} | {} |\n", name.substr(name.starts_with("0.") ? 2 : 0), setting.affects_result ? " †" : "",
        setting.default_value.empty() ? "required" : "`" + setting.default_value + "`", setting.values, setting.help);
  }
  return tables;
}

// Flags in the help become code, so that no renderer turns their dashes into a long dash.
std::string as_markdown(const std::string& help) {
  std::vector<std::string> words = split(help + ".", ' ');
  bool in_code = false;
  for (std::string& word : words) {
    const bool wrap = !in_code && (word.starts_with("--") || word.starts_with("http://"));
    in_code ^= std::ranges::count(word, '`') % 2 == 1;
    if (wrap) word = "`" + word.insert(word.find_last_not_of(".,;") + 1, "`");
  }
  return join(words, " ");
}

std::string flag_table(const std::vector<Flag>& flags) {
  std::string table = "\n| Flag | Meaning |\n|---|---|\n";
  for (const Flag& flag : flags) {
    std::vector<std::string> names = flag.names;
    if (!flag.value_name.empty()) names[0] += " " + flag.value_name;
    replace_all(names[0], "|", "\\|");
    table += fmt::format("| `{}` | {} |\n", join(names, "`, `"), as_markdown(flag.help));
  }
  return table;
}

std::string link_to(const std::string& heading) {
  std::string anchor = ascii_lower(heading);
  std::erase(anchor, '\'');
  std::ranges::replace(anchor, ' ', '-');
  return fmt::format("[{}](#{})", heading, anchor);
}

// A command's own flags, and links to the groups that it shares with other commands.
std::string command_section(const CommandName& command, const std::vector<FlagGroup>& groups) {
  std::vector<Flag> own;
  std::string shared;
  for (const FlagGroup& group : groups) {
    if (!group.serves(command.command)) continue;
    if (group.commands.size() == 1) {
      own.insert(own.end(), group.flags.begin(), group.flags.end());
      continue;
    }
    std::vector<std::string> names;
    for (const Flag& flag : group.flags) names.push_back(flag.names[0]);
    if (!group.hidden) shared += fmt::format("| {} | `{}` |\n", link_to(group.title), join(names, "`, `"));
  }
  return fmt::format("\n## {0}\n\n`finetune {0}{1} [FLAGS]`: {2}.\n{3}\n| Shared flags | |\n|---|---|\n{4}",
                     command.name, command.operands, command.summary, own.empty() ? "" : flag_table(own), shared);
}

std::string command_sections() {
  Options options;
  const std::vector<FlagGroup> groups = flag_groups(options);
  std::string page = "\n| Command | Purpose |\n|---|---|\n";
  for (const CommandName& command : kCommands)
    page += fmt::format("| {} | {}. |\n", link_to(command.name), command.summary);
  for (const CommandName& command : kCommands) page += command_section(command, groups);
  page += "\n## Shared flags\n";
  for (const FlagGroup& group : groups) {
    std::vector<std::string> users;
    for (const CommandName& command : kCommands) {
      if (group.serves(command.command)) users.emplace_back(command.name);
    }
    if (users.size() == 1) continue;
    page += fmt::format("\n### {}\n\nFor `{}`.{}\n{}", group.title, join(users, "`, `"),
                        group.hidden ? " `--help` leaves these flags out." : "", flag_table(group.flags));
  }
  return page;
}

// The page is written by hand up to the mark, and generated after the mark.
void check_generated_page(const std::string& name, const std::string& generated) {
  const fs::path path = source_directory() / "docs" / name;
  const std::string page = read_file(path);
  const size_t mark = page.find("<!-- Generated from ");
  REQUIRE(mark != std::string::npos);
  const std::string expected = page.substr(0, page.find('\n', mark) + 1) + generated;
  if (environment("FINETUNE_UPDATE_DOCS")) write_file(path, expected);
  INFO("To bring docs/" << name << " up to date, run: FINETUNE_UPDATE_DOCS=1 build/bin/test_config");
  CHECK((read_file(path) == expected));
}

}  // namespace

TEST_CASE("docs/configuration.md lists the settings as they are declared") {
  check_generated_page("configuration.md", settings_tables());
}

TEST_CASE("docs/commands.md lists the commands and flags as they are declared") {
  check_generated_page("commands.md", command_sections());
}

}  // namespace finetune::testing
