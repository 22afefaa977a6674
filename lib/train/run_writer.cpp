#include "train/run_writer.h"

#include <cmath>

#include "adapter/merged_model.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "config/dump.h"
#include "hub/hub.h"
#include "report/report.h"
#include "run/prompt_format.h"
#include "text/chat.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

OrderedJson loss_of(const Evaluation* evaluation, const char* split) {
  if (evaluation == nullptr || !evaluation->losses.contains(split)) return nullptr;
  return evaluation->losses.at(split);
}

// A histogram of the rows' lengths, in equal bins from 0.
OrderedJson count_lengths(const Examples& rows) {
  constexpr int64_t kBins = 40;
  const int64_t width = (longest_row(rows) / kBins) + 1;
  std::vector<int64_t> counts((longest_row(rows) / width) + 1);
  for (int64_t row = 0; row < rows.size(); ++row) ++counts[std::ssize(rows[row].input_ids) / width];
  return {{"bin_width", width}, {"counts", counts}};
}

// Hashes of what a split's scores are means over: the rows, however tokenised, and the labels, whatever their prompts.
OrderedJson hash_scored(const Examples& set) {
  Sha256 labels;
  for (int64_t index = 0; index < set.size(); ++index) {
    std::vector<int32_t> own;
    std::ranges::remove_copy(set[index].labels.subspan(1), std::back_inserter(own), kNoLabel);
    labels.add(bytes_of<int32_t>(own));
  }
  return {{"rows", sha256(bytes_of(set.arrays().row_hashes))}, {"labels", labels.finish()}};
}

OrderedJson count_rows_left_out(const Job& job) {
  return {{"validation", job.as_read.validation.count_rows() - job.splits.validation.count_rows()},
          {"test", job.as_read.test.count_rows() - job.splits.test.count_rows()}};
}

}  // namespace

RunWriter::RunWriter(const RunDirectory& directory, const Job& job, const Plan& plan, int64_t resumed_from)
    : directory_(directory),
      job_(job),
      plan_(plan),
      resumed_from_(resumed_from),
      config_(job.with_chat),
      prompter_(config_, job.text, job.taught),
      tokenizer_due_(prompter_.recipe().has_tokenizer()) {  // rows that came tokenised need no tokenizer
  if (!tokenizer_due_) return;
  if (config_.prompt.chat) chat_template_ = prompter_.recipe().chat_template().sole_source();
  // A model with a second template, for tool use, has no sole source, and keeps its own two templates.
  if (chat_template_ || !config_.prompt.chat)
    shipped_template_ = prompt_format(prompter_, Runtime::Transformers).chat_template;
}

void RunWriter::write_description(const std::vector<std::string>& command, const TrainingState& state,
                                  const Tensor& reference) const {
  const Identity& identity = state.identity;
  const bool from_hub = !identity.commit.empty();
  const OrderedJson config = config_to_json(config_);
  OrderedJson rows;
  OrderedJson scored;
  for (const auto& [name, split] : job_.named_splits()) {
    rows[name] = split->examples().count_rows();
    scored[name] = hash_scored(split->examples());
  }
  write_json(directory_.description(),
             {{"format_version", RunDirectory::kVersion},
              {"command", join(command, " ")},
              {"random_seed", config_.random_seed},
              {"base_model", config_.base_model},
              {"base_model_id", from_hub ? OrderedJson(split_hub_name(config_.base_model).id) : OrderedJson()},
              {"base_model_commit", from_hub ? OrderedJson(identity.commit) : OrderedJson()},
              {"model_hash", identity.model},
              {"data_hash", identity.data.tokens},
              {"rows_hash", identity.data.rows},
              {"recipe_hash", identity.data.recipe},
              {"held_out_hashes",
               {{"validation", job_.splits.validation.fingerprint()}, {"test", job_.splits.test.fingerprint()}}},
              {"scored_hashes", scored},
              {"pictures", job_.pictures.count},
              {"started", identity.date},
              {"quantization", job_.setup.describe_base()},
              {"rows", rows},
              {"rows_left_out", count_rows_left_out(job_)},
              {"row_lengths", count_lengths(job_.training.examples())},
              {"rows_per_update", state.size.rows},
              {"updates", job_.schedule(state.size).steps()},
              {"reward_command", config_.trainer.reinforcement.command.command.has_value()},
              {"inherits", config_.inheritance.has_value()},
              {"config", config}});
  write_file(directory_.path() / "config.yaml", config_to_yaml(job_.config));
  const fs::path model = directory_.model();
  make_directories(model);
  write_file(model / RunDirectory::kTrainedRows, job_.trained.serialize());
  write_json(model / RunDirectory::kHyperparameters, config);
  if (!job_.classes.empty())
    write_json(model / RunDirectory::kClasses,
               {{"format_version", RunDirectory::kVersion}, {"token_ids", job_.classes}});
  fs::remove(directory_.path() / "summary.json");
  if (reference.defined()) job_.adapter.save(model / RunDirectory::kReference, reference.cpu());
}

void RunWriter::write_changed_base(const WeightFiles& files, at::Device device, const Tensor& removed) const {
  if (fs::exists(directory_.changed_base())) return;
  log::note(
      "init_lora_weights changes the base weights, and the adapter fits only the changed weights, which are saved to "
      "{}.",
      directory_.changed_base().string());
  WeightReader reader(files, job_.setup, device, AdapterValues{&job_.adapter.layout, removed});
  MergedWeights weights(reader, {}, MergeInto::Trained);
  Staged folder(directory_.changed_base());
  write_model_folder(
      folder.path(), weights,
      {weights.stored_type(), job_.setup.quantization, [&](const ModulePlace& place) { return reader.held(place); }},
      job_.config);
  folder.commit();
}

void RunWriter::write_adapter(const Tensor& values) {
  const fs::path folder = directory_.adapter();
  directory_.forget_results_unless([&] { return job_.adapter.file_sha256(values); });
  job_.adapter.save(folder, values);
  if (!std::exchange(tokenizer_due_, false)) return;
  if (chat_template_) write_file(directory_.model() / kChatTemplateFile, *chat_template_);
  copy_tokenizer_files(job_.text.folder, folder, shipped_template_ ? shipped_template_ : chat_template_);
  fit_text_files(folder, prompter_);
  write_json(directory_.model() / RunDirectory::kTaughtTokens,
             {{"format_version", RunDirectory::kVersion}, {"special_token_ids", job_.taught}});
  note_system_prompt(config_, folder);
}

void RunWriter::write_statistics(const TrainingState& state) const {
  OrderedJson statistics;
  for (const char* split : {"training", "validation", "test"}) {
    OrderedJson series = {{"loss", OrderedJson::array()}, {"perplexity", OrderedJson::array()}};
    for (const Evaluation& evaluation : state.evaluations) {
      if (!evaluation.losses.contains(split)) continue;
      series["loss"].push_back(evaluation.losses.at(split));
      series["perplexity"].push_back(std::exp(evaluation.losses.at(split)));
      if (!evaluation.metrics.contains(split)) continue;
      for (const auto& [name, value] : evaluation.metrics.at(split).items())
        if (value.is_number()) series[name].push_back(value.get<double>());
    }
    statistics[split][config_.output_feature ? config_.output_feature->name : "output"] = series;
    statistics[split]["combined"]["loss"] = series["loss"];
  }
  statistics["evaluation_frequency"] = {{"frequency", 1}, {"period", "epoch"}};
  write_json(directory_.path() / "training_statistics.json", statistics);
}

OrderedJson RunWriter::write_summary(const TrainingState& state, const char* status,
                                     const std::vector<RankSummary>& ranks) const {
  const int64_t peak = std::ranges::max(ranks, {}, &RankSummary::peak_memory).peak_memory;
  OrderedJson by_rank;
  for (size_t index = 0; index < ranks.size(); ++index) {
    const auto& [device, weight_bytes, peak_memory, hash] = ranks[index];
    by_rank.push_back({{"rank", index},
                       {"device", device},
                       {"rows", state.rows[index]},
                       {"weight_bytes", weight_bytes},
                       {"peak_memory_gib", gibibytes(peak_memory)},
                       {"adapter_sha256", hash}});
    if (ranks.size() > 1)
      log::info("rank {}: {}, {} rows, adapter {}", index, device, state.rows[index], hash.substr(0, 12));
  }

  // The held-out losses are the kept adapter's.
  const Evaluation* last = state.evaluations.empty() ? nullptr : &state.evaluations.back();
  const Evaluation* kept = state.best >= 0 ? &state.evaluations[state.best] : state.evaluated() ? last : nullptr;
  const double rate = state.seconds > 0 ? static_cast<double>(state.tokens) / state.seconds : 0;
  OrderedJson summary = {
      {"format_version", RunDirectory::kVersion},
      {"run_directory", directory_.path().string()},
      {"adapter", directory_.adapter().string()},
      {"status", status},
      {"updates", state.step},
      {"adapter_update", kept != nullptr ? kept->step : state.step},
      {"train_loss",
       state.labels > 0 ? OrderedJson(state.loss_sum / static_cast<double>(state.labels)) : loss_of(last, "training")},
      {"validation_loss", loss_of(kept, "validation")},
      {"test_loss", loss_of(kept, "test")},
      {"rows_left_out", count_rows_left_out(job_)},
      {"tokens", state.tokens},
      {"computed_tokens", state.computed_tokens},
      {"tokens_per_s", rate},
      {"peak_memory_gib", gibibytes(peak)},
      {"resumed_from_update", resumed_from_},
      {"plan", plan_to_json(plan_)},
      {"ranks", by_rank}};
  for (const auto& [split, metrics] : kept != nullptr ? kept->metrics : std::map<std::string, Json>())
    summary[split + "_metrics"] = metrics;
  write_json(directory_.path() / "summary.json", summary);
  write_model_card(directory_.path(), directory_.adapter());
  write_run_report(directory_.path());
  log::info(
      "{} steps in {}, at {:.0f} tokens/s over all ranks, with a peak memory of {} per rank. The adapter of step "
      "{} is in {}",
      state.step, format_duration(state.seconds), rate, format_bytes(peak), summary["adapter_update"].get<int64_t>(),
      directory_.adapter().string());
  return summary;
}

}  // namespace finetune
