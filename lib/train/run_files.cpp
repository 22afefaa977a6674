#include "train/run_files.h"

#include "adapter/model_writer.h"
#include "base/files.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/names.h"
#include "data/encode/prompts.h"
#include "hub/hub.h"
#include "report/run_report.h"
#include "run/prompt_format.h"
#include "run/text_files.h"
#include "text/chat.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

OrderedJson loss_of(const Evaluation* evaluation, const char* split) {
  if (evaluation == nullptr || !evaluation->losses.contains(split)) return nullptr;
  return evaluation->losses.at(split);
}

// How many rows have each length, in bins of one width from 0 on.
OrderedJson count_lengths(const Examples& rows) {
  constexpr int64_t kBins = 40;
  const int64_t width = (longest_row(rows) / kBins) + 1;
  std::vector<int64_t> counts((longest_row(rows) / width) + 1);
  for (int64_t row = 0; row < rows.size(); ++row) ++counts[std::ssize(rows[row].input_ids) / width];
  return {{"bin_width", width}, {"counts", counts}};
}

// By split, hashes of what its scores are means over: the rows, whatever their tokens, and the labels, whatever their
// prompts.
OrderedJson hash_scored(const Job& job) {
  OrderedJson hashes;
  for (const auto& [name, set] : {std::pair{"training", &job.splits.training},
                                  {"validation", &job.splits.validation},
                                  {"test", &job.splits.test}}) {
    Sha256 labels;
    for (int64_t index = 0; index < set->size(); ++index) {
      std::vector<int32_t> own;
      std::ranges::remove_copy((*set)[index].labels.subspan(1), std::back_inserter(own), kNoLabel);
      labels.add(bytes_of<int32_t>(own));
    }
    hashes[name] = {{"rows", sha256(bytes_of(set->arrays().row_hashes))}, {"labels", labels.finish()}};
  }
  return hashes;
}

}  // namespace

void write_description(const RunDirectory& directory, const TrainRequest& request, const Job& job,
                       const TrainingState& state, int64_t updates) {
  const Identity& identity = state.identity;
  const OrderedJson config = config_to_json(job.settled_config());
  write_json(directory.description(),
             {{"format_version", RunDirectory::kVersion},
              {"command", join(request.command, " ")},
              {"random_seed", request.config.random_seed},
              {"base_model", request.config.base_model},
              {"base_model_id",
               identity.commit.empty() ? OrderedJson() : OrderedJson(split_hub_name(request.config.base_model).id)},
              {"base_model_commit", identity.commit.empty() ? OrderedJson() : OrderedJson(identity.commit)},
              {"model_hash", identity.model},
              {"data_hash", identity.data.tokens},
              {"rows_hash", identity.data.rows},
              {"recipe_hash", identity.data.recipe},
              {"held_out_hashes",
               {{"validation", job.splits.validation.fingerprint()}, {"test", job.splits.test.fingerprint()}}},
              {"scored_hashes", hash_scored(job)},
              {"started", identity.date},
              {"quantization", describe_quantization(job.setup.quantization)},
              {"rows",
               {{"training", job.splits.training.count_rows()},
                {"validation", job.splits.validation.count_rows()},
                {"test", job.splits.test.count_rows()}}},
              {"rows_left_out", job.rows_left_out()},
              {"row_lengths", count_lengths(job.training.examples())},
              {"rows_per_update", state.size.rows},
              {"updates", updates},
              {"reward_command", job.config.trainer.reinforcement.command.command.has_value()},
              {"config", config}});
  write_file(directory.path() / "config.yaml", config_to_yaml(job.config));
  make_directories(directory.path() / "model");
  write_file(directory.path() / "model" / RunDirectory::kTrainedRows, job.trained.serialize());
  write_json(directory.path() / "model" / RunDirectory::kHyperparameters, config);
  if (!job.classes.empty()) {
    write_json(directory.path() / "model" / RunDirectory::kClasses,
               {{"format_version", RunDirectory::kVersion}, {"token_ids", job.classes}});
  }
  fs::remove(directory.path() / "summary.json");
}

std::function<void()> keep_tokenizer(const RunDirectory& directory, const Job& job) {
  const auto config = std::make_shared<const Config>(job.settled_config());
  const auto prompter = std::make_shared<Prompter>(*config, job.text);
  if (!prompter->recipe().has_tokenizer()) return nullptr;  // the rows came tokenised
  const std::set<int32_t> taught = job.taught;
  prompter->show_too(taught);
  const auto source = config->prompt.chat ? prompter->recipe().chat_template().sole_source() : std::nullopt;
  // A model with a second template for tool use keeps its pair.
  const auto shipped =
      config->prompt.chat && !source ? std::nullopt : prompt_format(*prompter, Runtime::Transformers).chat_template;
  return [&directory, config, prompter, taught, source, shipped] {
    const fs::path model = directory.path() / "model";
    if (source) write_file(model / kChatTemplateFile, *source);
    copy_tokenizer_files(prompter->recipe().model().folder, directory.adapter(), shipped ? shipped : source);
    fit_text_files(directory.adapter(), *prompter);
    write_json(model / RunDirectory::kTaughtTokens,
               {{"format_version", RunDirectory::kVersion}, {"special_token_ids", taught}});
    note_system_prompt(*config, directory.adapter());
  };
}

void write_changed_base(const RunDirectory& directory, const Job& job, const WeightFiles& files, at::Device device,
                        const Tensor& removed) {
  if (fs::exists(directory.changed_base())) return;
  log::note("init_lora_weights changes the base weights, and the adapter will fit only those. They are saved to {}.",
            directory.changed_base().string());
  WeightReader reader(files, job.setup, device, AdapterValues{&job.adapter.layout, removed});
  MergedWeights weights(reader, {}, MergeInto::Trained);
  Staged folder(directory.changed_base());
  write_model_folder(
      folder.path(), weights,
      {weights.stored_type(), job.setup.quantization, [&](const ModulePlace& place) { return reader.held(place); }},
      job.config);
  folder.commit();
}

OrderedJson write_summary(const RunDirectory& directory, const TrainingState& state, const Plan& plan,
                          const RunOutcome& outcome) {
  OrderedJson ranks = OrderedJson::array();
  int64_t peak = 0;
  for (const RankSummary& rank : outcome.ranks) {
    const size_t index = ranks.size();
    peak = std::max(peak, rank.peak_memory);
    ranks.push_back({{"rank", index},
                     {"device", rank.device},
                     {"rows", state.rows[index]},
                     {"weight_bytes", rank.weight_bytes},
                     {"peak_memory_gib", gibibytes(rank.peak_memory)},
                     {"adapter_sha256", rank.adapter_sha256}});
    if (outcome.ranks.size() == 1) continue;
    log::info("rank {}: {}, {} rows, adapter {}", index, rank.device, state.rows[index],
              rank.adapter_sha256.substr(0, 12));
  }

  // The held-out losses are those of the adapter that is kept.
  const Evaluation* last = state.evaluations.empty() ? nullptr : &state.evaluations.back();
  const Evaluation* kept = state.best >= 0 ? &state.evaluations[state.best] : state.evaluated() ? last : nullptr;
  const double rate = state.seconds > 0 ? static_cast<double>(state.tokens) / state.seconds : 0;
  OrderedJson summary = {
      {"format_version", RunDirectory::kVersion},
      {"run_directory", directory.path().string()},
      {"adapter", directory.adapter().string()},
      {"status", outcome.status},
      {"updates", state.update},
      {"adapter_update", kept != nullptr ? kept->update : state.update},
      {"train_loss",
       state.labels > 0 ? OrderedJson(state.loss_sum / static_cast<double>(state.labels)) : loss_of(last, "training")},
      {"validation_loss", loss_of(kept, "validation")},
      {"test_loss", loss_of(kept, "test")},
      {"rows_left_out", read_json(directory.description())["rows_left_out"]},
      {"tokens", state.tokens},
      {"computed_tokens", state.computed_tokens},
      {"tokens_per_s", rate},
      {"peak_memory_gib", gibibytes(peak)},
      {"resumed_from_update", outcome.resumed_from},
      {"plan", plan_to_json(plan)},
      {"ranks", ranks}};
  for (const auto& [split, metrics] : kept != nullptr ? kept->metrics : std::map<std::string, Json>()) {
    summary[split + "_metrics"] = metrics;
  }
  write_json(directory.path() / "summary.json", summary);
  write_model_card(directory.path(), directory.adapter());
  write_run_report(directory.path());
  log::info(
      "{} updates in {}, at {:.0f} tokens/s over all ranks, with a peak memory of {} per rank. The adapter of update "
      "{} is in {}",
      state.update, format_duration(state.seconds), rate, format_bytes(peak), summary["adapter_update"].get<int64_t>(),
      directory.adapter().string());
  return summary;
}

}  // namespace finetune
