#include "commands.h"
#include "config/dump.h"

namespace finetune {

int run_validate(const Options& options) {
  const Config config = load_config(options.config);
  if (options.plan) return run_plan(options, config);
  fmt::print("{}", options.json ? dump_json(config_to_json(config)) + "\n" : config_to_yaml(config));
  log::info("The config is valid.");
  return 0;
}

}  // namespace finetune
