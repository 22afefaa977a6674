#include "train/opening.h"

#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/former_defaults.h"
#include "data/encode/prompt_rows.h"
#include "dist/collective/checks.h"
#include "run/trained_run.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

void replace_lost_template(OpenRun& run, Group& group) {
  std::optional<ChatConfig>& chat = run.config.prompt.chat;
  if (!chat || !chat->template_file) return;
  std::optional<fs::path> own;
  if (run.checkpoint) own = RunDirectory::kept_template(run.directory->path() / "model", run.directory->adapter());
  const fs::path kept = group.broadcast_text(own.value_or(""));
  if (fs::exists(*chat->template_file) || !fs::exists(kept)) return;
  log::note("{} is gone, so the run's copy of it is used.", *chat->template_file);
  chat->template_file = kept;
}

// Rank 0 settles the commit, and the cache's locks let each machine download a file once.
fs::path fetch_at_commit(const Config& config, ModelFiles files, std::string& commit, Group& group) {
  const auto fetch = [&] {
    return fetch_model(config.base_model, files, commit.empty() ? std::nullopt : std::optional(commit));
  };
  if (group.rank() == 0) commit = fetch().commit.value_or("");
  commit = group.broadcast_text(commit);
  return fetch().folder;
}

}  // namespace

Hardware agree_on_settings(const Config& config, const Placement& place) {
  const Hardware hardware = place.agreed_hardware();
  Config shared = config;
  shared.trainer.memory_limit.reset();  // which may differ from card to card
  const OrderedJson all = config_to_json(shared);
  std::map<std::string, std::string> values;
  for (const OrderedJson& part : {result_settings(config), all["trainer"], all["backend"]}) {
    for (const auto& [key, value] : part.items()) values[key] = dump_json(value);
  }
  require_agreement(*place.group, values, ExitCode::BadConfig);
  check_hardware(config, hardware);
  return hardware;
}

OpenRun open_or_resume(const TrainRequest& request, const Placement& place) {
  OpenRun run{request.config};
  const Config& config = run.config;
  const World& world = place.world;
  if (world.rank == 0) {
    const bool resume = request.resume || world.restart_count > 0;
    run.directory.emplace(request.choose_directory(), resume, config.adapter.merge_into_base);
    if (resume) run.checkpoint = run.directory->resume_point();
    run.state = run.checkpoint
                    ? run.checkpoint->state
                    : TrainingState{{.settings = result_settings(config), .date = std::time(nullptr)},
                                    resolve_update_size(config.trainer, count_replicas(config.backend, world.size))};
  }
  run.state = parse_state(place.group->broadcast_text(world.rank == 0 ? serialize(run.state) : ""));
  replace_defaults(run.config, run.state.identity.former_defaults);
  replace_lost_template(run, *place.group);
  if (const auto changes = changed_settings(run.state.identity.settings, config); !changes.empty()) {
    throw ConfigError("cannot resume, as these settings change the result:\n  {}\nRestore them, or start a new run.",
                      join(changes, "\n  "));
  }
  return run;
}

TrainedRows earlier_rows(const OpenRun& run, Group& group) {
  const fs::path stored = run.checkpoint ? run.directory.value().path() / "model" / RunDirectory::kTrainedRows : "";
  std::string bytes;
  if (group.rank() == 0) bytes = fs::exists(stored) ? read_file(stored) : inherited_rows(run.config).serialize();
  return TrainedRows::parse(group.broadcast_text(bytes), stored.string());
}

std::set<int32_t> find_taught_tokens(const OpenRun& run, const Job& job, Group& group) {
  const Config& config = job.config;
  const Recipe recipe(config, job.text);
  if (!recipe.has_tokenizer()) return {};
  const Tokenizer& tokenizer = recipe.tokenizer();
  std::set<int32_t> taught;
  if (group.rank() == 0) taught = inherited_tokens(config);
  if (run.checkpoint) taught.merge(read_taught_tokens(run.directory.value().path() / "model"));
  taught = Json::parse(group.broadcast_text(Json(taught).dump())).get<std::set<int32_t>>();
  taught.merge(special_labels(job.splits.training, tokenizer));
  if (!config.trainer.samples_answers()) return taught;

  // Prompts alone have no labels. What the answers should hold shows in the targets and in new_tokens.
  std::vector<std::string> texts = config.model_parameters.new_tokens;
  for (int64_t row = 0; row < job.splits.training.size(); ++row)
    texts.push_back(PromptRow::of(job.splits.training, row).target.value_or(""));
  for (const std::string& text : texts) {
    std::ranges::copy_if(tokenizer.encode(text, Tokenizer::Specials::Omit), std::inserter(taught, taught.end()),
                         [&](int32_t id) { return tokenizer.is_special(id); });
  }
  return taught;
}

// How quantised files are laid out shows only in their tensors.
fs::path fetch_description(const Config& config, Identity& identity, Group& group) {
  const fs::path folder = fetch_at_commit(config, ModelFiles::Description, identity.commit, group);
  const bool quantised = read_architecture(folder, config.model_parameters).stored_quantization.has_value();
  return quantised ? fetch_at_commit(config, ModelFiles::All, identity.commit, group) : folder;
}

WeightFiles fetch_weights(const Config& config, Identity& identity, Group& group) {
  WeightFiles files(fetch_at_commit(config, ModelFiles::All, identity.commit, group));
  const std::string hash = files.fingerprint();
  require_agreement(group, {{"the model", hash}}, ExitCode::BadInput);
  if (!identity.model.empty() && identity.model != hash) {
    throw InputError(
        "cannot resume: the model has changed since the run began. Give it the same model, or start a new run.");
  }
  identity.model = hash;
  return files;
}

void check_data(const Splits& splits, Identity& identity, Group& group) {
  const DataIdentity now = identify(splits);
  require_agreement(group, {{"the data", now.tokens}}, ExitCode::BadInput);
  if (const auto change = find_change(identity.data, identity.date, splits))
    throw InputError("cannot resume: {} since the run began. Restore it, or start a new run.", *change);
  if (!identity.data.tokens.empty() && identity.data.tokens != now.tokens)
    log::warning("the files are unchanged, but this release makes other tokens of them. The run goes on with those.");
  identity.data = now;
}

}  // namespace finetune
