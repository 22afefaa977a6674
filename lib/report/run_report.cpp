#include "report/run_report.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/strings.h"
#include "report/page.h"

namespace finetune {
namespace {

Json read_if_there(const fs::path& path) { return fs::exists(path) ? read_json(path) : Json(); }

Chart length_chart(const Json& lengths) {
  Chart chart{"Training rows by length", "tokens", {{}}, true, lengths["bin_width"].get<double>()};
  auto& bars = chart.series[0].points;
  for (const Json& count : lengths["counts"])
    bars.emplace_back(static_cast<double>(bars.size()) * chart.bar_width, count.get<double>());
  return chart;
}

void add_curves(Page& page, const std::vector<Json>& events, const Json& description) {
  const Json updates = {{"event", "update"}};
  Chart loss{"Loss", "update", {series_of(events, "training", updates, "loss")}, false};
  for (const char* split : {"validation", "test"})
    loss.series.push_back(series_of(events, split, {{"split", split}}, "loss"));
  Chart memory{"GPU memory, GiB", "update"};
  Chart busy{"GPU utilisation, %", "update"};
  for (int rank = 0;; ++rank) {
    const std::string name = fmt::format("rank {}", rank);
    memory.series.push_back(series_of(events, name, {{"rank", rank}}, "memory_bytes", 0x1p-30));
    busy.series.push_back(series_of(events, name, {{"rank", rank}}, "utilization_percent"));
    if (memory.series.back().points.empty()) break;
  }
  const auto by_update = [&](const char* title, const char* key) {
    return Chart{title, "update", {series_of(events, "", updates, key)}};
  };
  page.charts({loss, by_update("Learning rate", "learning_rate"),
               by_update("Gradient norm, before clipping", "grad_norm"),
               by_update("Tokens a second, on all ranks", "tokens_per_s"), memory, busy,
               length_chart(description["row_lengths"])});
}

TextRows rank_table(const Json& summary) {
  TextRows rows = {{"Rank", "Device", "Rows", "Frozen weights", "Peak memory, GiB", "Adapter's SHA-256"}};
  for (const Json& rank : summary["ranks"]) {
    rows.push_back({show(rank["rank"]), show(rank["device"]), show(rank["rows"]),
                    format_bytes(rank["weight_bytes"].get<int64_t>()), show(rank["peak_memory_gib"]),
                    show(rank["adapter_sha256"]).substr(0, 16)});
  }
  return rows;
}

TextRows sample_table(const Json& samples) {
  TextRows rows = {{"Prompt", "Expected", "Base", "With the adapter"}};
  for (const Json& sample : samples["samples"]) {
    rows.push_back({show(sample["prompt"]), show(sample["expected"]), show(sample["base"]), show(sample["adapter"])});
  }
  return rows;
}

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

std::vector<Json> read_metrics(const fs::path& run) {
  std::vector<Json> events;
  if (!fs::exists(run / "metrics.jsonl")) return events;
  for (const std::string& line : split(read_file(run / "metrics.jsonl"), '\n')) {
    Json event = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (event.contains("event") && event.contains("update")) events.push_back(std::move(event));
  }
  return events;
}

Series series_of(const std::vector<Json>& events, const std::string& name, const Json& filter, const char* key,
                 double factor) {
  Series series{name};
  for (const Json& event : events) {
    bool wanted = event.value(key, Json()).is_number();
    for (const auto& [field, value] : filter.items()) wanted = wanted && event.value(field, Json()) == value;
    if (wanted) series.points.emplace_back(event["update"].get<double>(), factor * event[key].get<double>());
  }
  return series;
}

TextRows score_table(const Json& evaluation) {
  TextRows rows = {{"", "base", "adapter"}};
  for (const char* key : {"loss", "perplexity", "token_accuracy", "exact_match"}) {
    if (evaluation["adapter"].contains(key))
      rows.push_back({key, show(evaluation.contains("base") ? evaluation["base"][key] : Json()),
                      show(evaluation["adapter"][key])});
  }
  return rows;
}

void write_run_report(const fs::path& run) {
  const Json description = read_json(run / "description.json");
  const Json summary = read_if_there(run / "summary.json");
  Page page(run.filename().string(),
            fmt::format("{}, {}; {} training rows, {} in an update", show(description["base_model"]),
                        show(description["quantization"]), show(description["rows"]["training"]),
                        show(description["rows_per_update"])));
  if (!summary.is_null()) {
    page.figures({{"Status", show(summary["status"])},
                  {"Updates", show(summary["updates"])},
                  {"Training loss", show(summary["train_loss"])},
                  {"Validation loss", show(summary["validation_loss"])},
                  {"Test loss", show(summary["test_loss"])},
                  {"Tokens a second", show(summary["tokens_per_s"])},
                  {"Peak memory, GiB", show(summary["peak_memory_gib"])}});
  }
  add_curves(page, read_metrics(run), description);
  if (const Json evaluation = read_if_there(run / "evaluation.json"); !evaluation.is_null()) {
    page.heading(fmt::format("Evaluation on {} rows of {}", show(evaluation["rows"]), show(evaluation["data"])));
    page.table(score_table(evaluation));
  }
  page.heading("Sample answers");
  if (const Json samples = read_if_there(run / "samples.json"); !samples.is_null()) {
    page.table(sample_table(samples));
  } else {
    page.code("None yet. Run: finetune evaluate --generate --rows 20 --model_path " + run.string());
  }
  if (!summary.is_null()) {
    page.heading("Ranks");
    page.table(rank_table(summary));
  }
  page.heading("Config");
  page.code(read_file(run / "config.yaml"));
  page.save(run / "report.html");
}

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
