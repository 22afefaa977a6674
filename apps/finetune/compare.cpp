#include "base/strings.h"
#include "commands.h"
#include "track/comparison.h"

namespace finetune {

int run_compare(const Options& options) {
  const RunComparison comparison(options.model_paths);
  Options page = options;
  page.output = options.output.value_or("comparison.html");
  page.overwrite = options.overwrite || RunComparison::is_page(*page.output);
  check_answers_file(page);
  comparison.write_page(*page.output);

  if (options.json) {
    OrderedJson json = comparison.to_json();
    json["page"] = fs::absolute(*page.output).string();
    fmt::print("{}\n", dump_json(json));
  } else {
    const TextRows settings = comparison.settings();
    fmt::print("{}\n{}", settings.size() > 1 ? format_table(settings) : "The settings are the same.\n",
               format_table(comparison.scores()));
    for (const auto& [title, rows] : comparison.differences())
      fmt::print("\n{}\n{}", printable(title), format_table(rows));
  }
  if (const std::vector<std::string> unpaired = comparison.unpaired(); !unpaired.empty()) {
    log::note(
        "the first run and {} have no generated answers to the same rows. To learn whether they differ by more than "
        "chance, run `finetune evaluate --generate` on each.",
        join(unpaired));
  }
  if (!comparison.share_held_out_rows())
    log::warning("the runs' held-out rows or tokens differ, so their validation and test losses do not compare.");
  log::info("The curves are in {}", *page.output);
  return 0;
}

}  // namespace finetune
