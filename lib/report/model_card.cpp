#include <fmt/format.h>

#include "base/strings.h"
#include "report/run_report.h"

namespace finetune {
namespace {

// Indented, so that nothing in the text can end the block.
std::string code_block(std::string_view text) {
  std::string block;
  for (const std::string& line : split(printable(text), '\n')) block += "    " + line + "\n";
  return block;
}

std::string how_to_prompt(const Json& config) {
  const Json& prompt = config["prompt"];
  if (prompt.contains("chat")) return "Prompt it through the chat template that it was trained with.\n";
  if (prompt["template"].is_null() && prompt["task"].is_null())
    return "It was trained on prompts as they are, with no template.\n";
  const std::string task = prompt["task"].is_null() ? "" : "\nIts task was:\n\n" + code_block(show(prompt["task"]));
  if (prompt["template"].is_null()) return "Prompt it with Ludwig's task template.\n" + task;
  return "Prompt it with this template:\n\n" + code_block(show(prompt["template"])) + task;
}

}  // namespace

void write_model_card(const fs::path& run, const fs::path& adapter) {
  const Json description = read_json(run / "description.json");
  const Json summary = read_json(run / "summary.json");
  const Json peft = read_json(adapter / "adapter_config.json");
  const Json& config = description["config"];
  const Json& rope = config["model_parameters"]["rope_scaling"];
  const TextRows facts = {
      {"base", show(peft["base_model_name_or_path"])},
      {"commit", show(description["base_model_commit"])},
      {"held in", show(description["quantization"])},
      {"RoPE scaling", rope["rope_type"].is_null() ? "the base's own" : show(rope) + ", to be given to the base too"},
      {"rank, alpha", fmt::format("{}, {}", show(peft["r"]), show(peft["lora_alpha"]))},
      {"training rows", show(description["rows"]["training"])},
      {"updates", fmt::format("{} of {} rows", show(summary["adapter_update"]), show(description["rows_per_update"]))},
      {"optimizer", fmt::format("{}, at a rate of {}", show(config["trainer"]["optimizer"]["type"]),
                                show(config["trainer"]["learning_rate"]))},
      {"validation loss", show(summary["validation_loss"])},
      {"test loss", show(summary["test_loss"])}};
  // The hub takes only its own ids as a base_model.
  const std::string base = description["base_model_id"].is_null()
                               ? ""
                               : fmt::format("base_model: {}\n", description["base_model_id"].dump());
  write_file(adapter / "README.md",
             fmt::format(
                 "---\n{}library_name: peft\npipeline_tag: text-generation\ntags: [lora]\n---\n\n# A LoRA "
                 "adapter\n\n{}\n## Use\n\n"
                 "Load the base as it was held in training, then call `peft.PeftModel.from_pretrained(base, FOLDER)`.\n"
                 "The licences of the base and of the data apply.\n\n{}",
                 base, code_block(trim(format_table(facts))), how_to_prompt(config)));
}

}  // namespace finetune
