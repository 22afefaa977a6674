#include "base/strings.h"
#include "report/report.h"

namespace finetune {
namespace {

constexpr const char* kRewardUse =
    "The base is an `AutoModelForSequenceClassification` with `num_labels=1`. The score is that of the last token,\n"
    "EOS, so set `pad_token_id` to the padding token of this folder's tokenizer, which is not EOS.\n";

Json read_if_there(const fs::path& path) { return fs::exists(path) ? read_json(path) : Json(); }

// `key` by step, from the events that have all of `filter`'s values.
Series series_of(const std::vector<Json>& events, const std::string& name, const Json& filter, const char* key,
                 double factor = 1) {
  Series series{name};
  for (const Json& event : events) {
    bool wanted = event.value(key, Json()).is_number();
    for (const auto& [field, value] : filter.items()) wanted = wanted && event.value(field, Json()) == value;
    if (wanted) series.points.emplace_back(event["update"].get<double>(), factor * event[key].get<double>());
  }
  return series;
}

Chart length_chart(const Json& lengths) {
  Chart chart{"Training rows by length", "tokens", {{}}, true, lengths["bin_width"].get<double>()};
  auto& bars = chart.series[0].points;
  for (const Json& count : lengths["counts"])
    bars.emplace_back(static_cast<double>(bars.size()) * chart.bar_width, count.get<double>());
  return chart;
}

Chart dataset_chart(const std::vector<Json>& events) {
  std::map<std::string, Series> by_name;
  const bool validated = !series_of(events, "", {{"split", "validation"}}, "loss").points.empty();
  for (const Json& event : events) {
    if (event.value("split", "") != (validated ? "validation" : "test") || !event.contains("datasets")) continue;
    for (const auto& [name, loss] : event["datasets"].items()) {
      by_name.try_emplace(name, Series{name}).first->second.points.emplace_back(event["update"], loss);
    }
  }
  Chart chart{"Held-out loss, by dataset", "step", {}, false};
  for (const auto& [name, series] : by_name) chart.series.push_back(series);
  return chart;
}

void add_curves(Page& page, const std::vector<Json>& events, const Json& description) {
  const Json steps = {{"event", "update"}};
  const auto by_split = [&](const char* title, const char* key) {
    Chart chart{title, "step", {series_of(events, "training", steps, key)}, false};
    for (const char* split : {"validation", "test"})
      chart.series.push_back(series_of(events, split, {{"split", split}}, key));
    return chart;
  };
  Chart memory{"GPU memory, GiB", "step"};
  Chart busy{"GPU utilisation, %", "step"};
  for (int rank = 0;; ++rank) {
    const std::string name = fmt::format("rank {}", rank);
    memory.series.push_back(series_of(events, name, {{"rank", rank}}, "memory_bytes", 0x1p-30));
    busy.series.push_back(series_of(events, name, {{"rank", rank}}, "utilization_percent"));
    if (memory.series.back().points.empty()) break;
  }
  const auto by_step = [&](const char* title, const char* key) {
    return Chart{title, "step", {series_of(events, "", steps, key)}};
  };
  std::vector<Chart> charts = {by_split("Loss", "loss"), dataset_chart(events)};
  for (const char* key : kObjectiveMetrics) charts.push_back(by_split(key, key));
  charts.insert(charts.end(),
                {by_step("Learning rate", "learning_rate"), by_step("Gradient norm, before clipping", "grad_norm"),
                 by_step("Tokens a second, on all ranks", "tokens_per_s"), memory, busy,
                 length_chart(description["row_lengths"])});
  page.charts(charts);
}

TextRows commonest_confusions(const Json& confusion) {
  constexpr size_t kShown = 50;
  std::vector<std::tuple<int64_t, std::string, std::string>> mistakes;
  for (const auto& [truth, counts] : confusion.items()) {
    for (const auto& [predicted, count] : counts.items()) {
      if (predicted != truth && count > 0) mistakes.emplace_back(count, truth, predicted);
    }
  }
  std::ranges::stable_sort(mistakes, std::greater(), [](const auto& mistake) { return std::get<0>(mistake); });
  mistakes.resize(std::min(mistakes.size(), kShown));
  TextRows rows = {{"true", "predicted", "rows"}};
  for (const auto& [count, truth, predicted] : mistakes) rows.push_back({truth, predicted, std::to_string(count)});
  return rows;
}

void add_classes(Page& page, const std::string& rows, const Json& scores) {
  constexpr size_t kMostLabelsDrawn = 40;
  if (!scores.contains("confusion")) return;
  if (scores["confusion"].size() <= kMostLabelsDrawn) {
    page.heading("Confusion matrix on " + rows);
    page.heat_map("true ↓, predicted →", scores["confusion"]);
  } else {
    page.heading("Commonest confusions on " + rows);
    page.table(commonest_confusions(scores["confusion"]));
  }
  page.table(class_table(scores));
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

void add_samples(Page& page, const Json& samples) {
  const bool has_parent = !samples["samples"].empty() && samples["samples"][0].contains("parent");
  TextRows rows = {{"Prompt", "Expected", "Base", "Parent", "With the adapter"}};
  for (const Json& sample : samples["samples"]) {
    rows.emplace_back();
    for (const char* key : {"prompt", "expected", "base", "parent", "adapter"})
      rows.back().push_back(show(sample.value(key, Json())));
  }
  for (std::vector<std::string>& row : rows)
    if (!has_parent) row.erase(row.end() - 2);
  page.table(rows, {}, samples["samples"]);
}

void add_evaluation(Page& page, const Json& evaluation) {
  const int64_t left_out = evaluation.value("rows_left_out", 0);
  page.heading(fmt::format("Evaluation on {} rows of {}{}", show(evaluation["rows"]), show(evaluation["data"]),
                           left_out > 0 ? fmt::format(", without {} that were trained on", left_out) : ""));
  if (evaluation.contains("answers")) {
    page.paragraph(
        fmt::format("{} answers were generated{}. Each 95% interval is in brackets.", show(evaluation["answers"]),
                    evaluation.contains("schema") ? ", and held to the schema in " + show(evaluation["schema"]) : ""));
  }
  page.number_table(score_table(evaluation));
  add_worst_rows(page, evaluation);
  add_classes(page, "the evaluated rows", evaluation);
  if (evaluation.contains("samples")) add_samples(page, evaluation);
}

// A few sampled answers, evenly spaced over the run.
void add_answers_over_time(Page& page, std::vector<Json> events) {
  constexpr size_t kShown = 12;
  std::erase_if(events, [](const Json& event) { return event["event"] != "update" || !event.contains("sample"); });
  if (events.empty()) return;
  TextRows rows = {{"Step", "Prompt", "Answer", "Reward"}};
  const size_t count = std::min(events.size(), kShown);
  for (size_t i = 0; i < count; ++i) {
    const Json& event = events[i * (events.size() - 1) / std::max<size_t>(count - 1, 1)];
    const Json& sample = event["sample"];
    rows.push_back({show(event["update"]), show(sample["prompt"]), show(sample["response"]), show(sample["reward"])});
  }
  page.heading("Answers sampled in training");
  page.table(rows);
}

// Indented, so that nothing in the text can end the block.
std::string code_block(std::string_view text) {
  std::string block;
  for (const std::string& line : split(printable(text), '\n')) block += "    " + line + "\n";
  return block;
}

bool is_reward_model(const Json& config) { return config["trainer"]["type"] == "reward"; }

std::string how_to_prompt(const Json& config) {
  const Json& prompt = config["prompt"];
  if (prompt.contains("text")) return "The adapter was trained on whole documents, and continues a text.\n";
  if (prompt.contains("chat") && prompt["chat"].value("user", Json()).is_string()) {
    const Json& system = prompt["chat"]["system"];
    return "Prompt the model through its chat template, with this as the user's turn:\n\n" +
           code_block(show(prompt["chat"]["user"])) +
           (system.is_null() ? "" : "\nThe system prompt was:\n\n" + code_block(show(system)));
  }
  if (prompt.contains("chat")) return "Prompt the model through the chat template that was used in training.\n";
  if (prompt["template"].is_null() && prompt["task"].is_null())
    return "The adapter was trained on prompts as they are, with no template.\n";
  const std::string task = prompt["task"].is_null() ? "" : "\nThe task was:\n\n" + code_block(show(prompt["task"]));
  if (prompt["template"].is_null()) return "Prompt the model with Ludwig's task template.\n" + task;
  return "Prompt the model with this template:\n\n" + code_block(show(prompt["template"])) + task;
}

}  // namespace

std::vector<Chart> overlaid_curves(const std::vector<std::pair<std::string, fs::path>>& runs) {
  std::vector<Chart> charts;
  for (const auto& [name, run] : runs) {
    const std::vector<Json> events = read_metrics(run);
    const Json steps = {{"event", "update"}};
    const Json validation = {{"split", "validation"}};
    size_t next = 0;
    const auto add = [&](const std::string& title, const Json& filter, const char* key, bool from_zero) {
      if (next == charts.size()) charts.push_back({title, "step", {}, from_zero});
      charts[next++].series.push_back(series_of(events, name, filter, key));
    };
    add("Training loss", steps, "loss", false);
    add("Validation loss", validation, "loss", false);
    for (const char* key : kObjectiveMetrics) add(fmt::format("Validation {}", key), validation, key, false);
    add("Learning rate", steps, "learning_rate", true);
    add("Tokens a second", steps, "tokens_per_s", true);
  }
  return charts;
}

TextRows class_table(const Json& scores) {
  TextRows rows = {{"label", "rows", "precision", "recall", "f1"}};
  for (const auto& [label, counts] : scores["confusion"].items()) {
    int64_t total = 0;
    for (const int64_t count : counts) total += count;
    rows.push_back({label, std::to_string(total), show(scores["precision"][label]), show(scores["recall"][label]),
                    show(scores["f1"][label])});
  }
  return rows;
}

void write_run_report(const fs::path& run) {
  const Json description = read_json(run / "description.json");
  const Json summary = read_if_there(run / "summary.json");
  Page page(run.filename().string(),
            fmt::format("{}, {}; {} training rows, {} in a step", show(description["base_model"]),
                        show(description["quantization"]), show(description["rows"]["training"]),
                        show(description["rows_per_update"])));
  if (!summary.is_null()) {
    page.figures({{"Status", show(summary["status"])},
                  {"Steps", show(summary["updates"])},
                  {"Training loss", show(summary["train_loss"])},
                  {"Validation loss", show(summary["validation_loss"])},
                  {"Test loss", show(summary["test_loss"])},
                  {"Tokens a second", show(summary["tokens_per_s"])},
                  {"Peak memory, GiB", show(summary["peak_memory_gib"])}});
  }
  const std::vector<fs::path> evaluations = evaluation_files(run);
  for (const fs::path& file : evaluations) add_evaluation(page, read_json(file));
  const std::vector<Json> events = read_metrics(run);
  if (!evaluations.empty()) page.heading("Training");
  add_curves(page, events, description);
  add_answers_over_time(page, events);
  if (evaluations.empty() && !summary.is_null()) {
    const std::string split = summary.contains("test_metrics") ? "test" : "validation";
    add_classes(page, fmt::format("the {} rows", split), summary.value(split + "_metrics", Json()));
  }
  if (const Json samples = read_if_there(run / "samples.json"); !samples.is_null()) {
    page.heading("Sample answers");
    add_samples(page, samples);
  } else if (!is_reward_model(description["config"]) && evaluations.size() < 2) {
    page.heading("Sample answers");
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
  const fs::path named = show(peft["base_model_name_or_path"]);  // a folder's path stays on this machine
  const TextRows facts = {
      {"base", named.is_absolute() ? (named / "").parent_path().filename().string() : named.string()},
      {"commit", show(description["base_model_commit"])},
      {"held in", show(description["quantization"])},
      {"RoPE scaling", rope["rope_type"].is_null() ? "the base's own" : show(rope) + ", to be given to the base too"},
      {"rank, alpha", fmt::format("{}, {}", show(peft["r"]), show(peft["lora_alpha"]))},
      {"objective", show(config["trainer"]["type"])},
      {"training rows", show(description["rows"]["training"])},
      {"steps", fmt::format("{} of {} rows", show(summary["adapter_update"]), show(description["rows_per_update"]))},
      {"optimizer", fmt::format("{}, at a rate of {}", show(config["trainer"]["optimizer"]["type"]),
                                show(config["trainer"]["learning_rate"]))},
      {"validation loss", show(summary["validation_loss"])},
      {"test loss", show(summary["test_loss"])}};
  // The hub takes only its own ids as a base_model, without a GGUF's tag.
  const std::string base =
      description["base_model_id"].is_null()
          ? ""
          : fmt::format("base_model: {}\n", dump_json(split(show(description["base_model_id"]), ':').front()));
  write_file(
      adapter / "README.md",
      fmt::format(
          "---\n{}library_name: peft\npipeline_tag: {}\ntags: [lora]\n---\n\n# A LoRA "
          "adapter\n\n{}\n## Use\n\n"
          "Load the base as it was held in training, then call `peft.PeftModel.from_pretrained(base, FOLDER)`.\n"
          "{}The licences of the base and of the data apply.\n\n{}",
          base, is_reward_model(config) ? "text-classification" : "text-generation",
          code_block(trim(format_table(facts))), is_reward_model(config) ? kRewardUse : "", how_to_prompt(config)));
}

}  // namespace finetune
