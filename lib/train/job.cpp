#include "train/job.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "arch/model_text.h"
#include "base/log.h"
#include "base/strings.h"
#include "data/encode/feedback.h"
#include "data/encode/prompts.h"
#include "hub/hub.h"
#include "objective/rewards.h"
#include "run/run_directory.h"
#include "text/tokenizer.h"
#include "train/answer_evaluator.h"

namespace finetune {
namespace {

// A run that changed its base stores the changed base beside the adapter.
PeftAdapter read_pretrained(const std::string& name, const fs::path& base, const Architecture& model,
                            ScalarUse scalar) {
  const fs::path folder = fetch_adapter(name).folder;
  const fs::path own_base = fs::weakly_canonical(folder / ".." / RunDirectory::kChangedBase);
  const bool in_a_run = fs::exists(own_base.parent_path() / RunDirectory::kHyperparameters);
  if (in_a_run && fs::exists(own_base) && !fs::equivalent(own_base, base)) {
    throw ConfigError(
        "adapter.pretrained_adapter_weights: {} fits only the base that its run made. Set base_model to {}.",
        folder.string(), own_base.string());
  }
  refuse_other_training(folder);
  return read_adapter(folder, model, scalar);
}

// Other names may select the same weights, as `all-linear` does.
void check_targets(const Config& config, const PeftAdapter& pretrained, const Architecture& model) {
  const AdapterConfig& given = config.adapter;
  const auto is_stored = [&](const std::vector<std::string>& names, const char* key) {
    const OrderedJson stored = pretrained.config.value(key, OrderedJson());
    return names.empty() ||
           std::is_permutation(names.begin(), names.end(), stored.begin(), stored.end(),
                               [](const OrderedJson& one, const OrderedJson& other) { return one == other; });
  };
  if (is_stored(given.target_modules, "target_modules") && is_stored(given.target_parameters, "target_parameters"))
    return;
  const auto adapted = [](const AdapterLayout& layout) {
    std::set<std::string> keys;
    for (const AdapterTensor& tensor : layout.tensors())
      if (tensor.scale != 0) keys.insert(tensor.key);
    return keys;
  };
  const AdapterConfig targets{
      .r = 1, .alpha = 1, .target_modules = given.target_modules, .target_parameters = given.target_parameters};
  if (adapted(pretrained.layout) ==
      adapted(
          new_adapter(targets, model.with_module_prefix(pretrained.layout.module_prefix()), ScalarUse::None).layout))
    return;
  throw ConfigError(
      "adapter.target_modules and target_parameters: the adapter that the run starts from adapts other weights, which "
      "cannot change. Remove those keys, or train a new adapter.");
}

PeftAdapter adapter_for(const Config& config, const fs::path& base, const Architecture& model) {
  const auto& pretrained = config.adapter.pretrained_adapter_weights;
  const ScalarUse scalar = config.trainer.objective().scalar;
  PeftAdapter adapter =
      pretrained ? read_pretrained(*pretrained, base, model, scalar) : new_adapter(config.adapter, model, scalar);
  if (pretrained && config.inheritance) check_targets(config, adapter, model);
  if (pretrained && config.inheritance && config.trainer.objective().supervised()) {
    adapter.layout.set_dropout(config.adapter.dropout);
    adapter.config["lora_dropout"] = config.adapter.dropout;
  }
  if (!config.trainer.objective().supervised() && adapter.layout.style().dropout > 0) {
    log::note("the adapter's lora_dropout has no effect: `{}` trains without it, as in TRL.",
              name_of(config.trainer.type));
    adapter.layout.set_dropout(0);
  }
  const HubName name =
      fs::is_directory(config.base_model) ? HubName{config.base_model} : split_hub_name(config.base_model);
  adapter.config["base_model_name_or_path"] = name.id;
  adapter.config.erase("revision");
  if (name.revision) adapter.config["revision"] = *name.revision;
  if (pretrained && has_own_scales(adapter)) {
    log::warning(
        "the adapter's rank_pattern or alpha_pattern gives modules scales of their own, which older vLLM does not "
        "read. To serve it there, export it with --format merged.");
  }
  return adapter;
}

void check_plateau_split(const SchedulerConfig& scheduler, const Splits& splits, bool evaluates) {
  const std::string& name = scheduler.reduce_eval_split;
  if (scheduler.reduce_on_plateau == 0 || name == "training") return;
  if (evaluates && (name == "test" ? splits.test : splits.validation).size() > 0) return;
  throw ConfigError(
      "trainer.learning_rate_scheduler.reduce_eval_split: no {} rows are evaluated. Add some, or use `training`.",
      name);
}

// KTO's authors advise that good answers weigh 1 to 4/3 times as much as bad ones, in total.
void warn_of_imbalance(const PreferenceConfig& settings, const Examples& rows) {
  double good = 0;
  for (int64_t index = 0; index < rows.size(); ++index) {
    const Role role = rows.tag(index).role;
    good += role == Role::Chosen || role == Role::Desirable ? 1 : 0;
  }
  const double bad = static_cast<double>(rows.size()) - good;
  if (good == 0 || bad == 0) {
    return log::warning(
        "all the training answers are {}, and KTO learns best from both kinds. Check trainer.label_column.",
        good == 0 ? "bad" : "good");
  }
  const double ratio = good * settings.desirable_weight / (bad * settings.undesirable_weight);
  if (good == bad || (ratio > 0.99 && ratio < 1.34)) return;
  const double even = bad * settings.undesirable_weight / good;
  log::warning(
      "there are {} good and {} bad training answers. To balance them, set trainer.desirable_weight between {:.3g} and "
      "{:.3g}.",
      good, bad, even, even * 4 / 3);
}

// The costliest rows of this length: they share no prefix, and every token is a label.
Examples stand_in_rows(const Config& config, const ModelText& model, int64_t length) {
  if (length > config.stretched(model.context_length)) {
    throw ConfigError("--max_length: the model's context is {} tokens. Give at most that.",
                      config.stretched(model.context_length));
  }
  const TrainerConfig& trainer = config.trainer;
  const int64_t rows = std::max(trainer.effective_batch_size.value_or(0),
                                trainer.batch_size.value_or(1) * trainer.gradient_accumulation_steps.value_or(1) * 8);
  ExamplesBuilder examples;
  for (int64_t index = 0; index < 2 * std::clamp<int64_t>(rows, 32, 1024); ++index) {
    const std::vector<int32_t> ids(length, static_cast<int32_t>(index % model.vocabulary_size));
    const Role role = !trainer.compares_answers() ? Role::Answer : index % 2 == 0 ? Role::Chosen : Role::Rejected;
    examples.add({ids, ids}, {.role = role});
  }
  return std::move(examples).finish();
}

constexpr int64_t kRowsAtOnce = 256;

// An embedding that pretraining never used has either decayed to almost zero, or drifted along with the other unused
// embeddings. The matrix's last row is taken to be unused.
std::vector<int64_t> find_suspects(const Tensor& matrix, const std::vector<int64_t>& ids) {
  const int64_t last = matrix.size(0) - 1;
  const auto lengths = [](const Tensor& rows) { return rows.to(at::kFloat).norm(2, 1); };
  const auto typical = lengths(matrix.slice(0, 0, last, (last / kRowsAtOnce) + 1)).median().item<double>();
  std::vector<int64_t> suspects;
  ops::for_chunks(std::ssize(ids), kRowsAtOnce, [&](ops::RowRange part) {
    const Tensor index = at::tensor(at::IntArrayRef(ids).slice(part.first, part.count));
    const Tensor rows = matrix.index_select(0, index).to(at::kFloat);
    const Tensor odd =
        (lengths(rows) < 0.02 * typical) | ((lengths(rows - matrix[last]) < 0.05 * typical) & (index != last));
    const Tensor found = index.masked_select(odd);
    for (int64_t i = 0; i < found.numel(); ++i) suspects.push_back(found[i].item<int64_t>());
  });
  return suspects;
}

// Removes the ids that are not special, and gives the first few tokens' names.
std::string keep_special(std::vector<int64_t>& ids, const fs::path& tokenizer_folder) {
  constexpr size_t kShown = 10;
  std::unique_ptr<Tokenizer> tokenizer;
  try {
    tokenizer = load_tokenizer(tokenizer_folder);
    std::erase_if(ids, [&](int64_t id) { return !tokenizer->is_special(static_cast<int32_t>(id)); });
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): rows that are already tokenised need no tokenizer
  }
  std::vector<std::string> names;
  for (const int64_t id : std::span(ids).first(std::min(ids.size(), kShown)))
    names.push_back(tokenizer ? tokenizer->decode(std::array{static_cast<int32_t>(id)}, false) : std::to_string(id));
  return join(names);
}

}  // namespace

Job::Job(const Config& config, const fs::path& folder, const Hardware& hardware, std::time_t date, TrainedRows earlier,
         std::optional<int64_t> row_length)
    : config(config),
      with_chat(config),
      folder(folder),
      hardware(hardware),
      setup(setup_for(folder, config, hardware)),
      adapter(adapter_for(config, folder, setup.architecture)),
      trained(std::move(earlier)) {
  const AdapterStyle& style = adapter.layout.style();
  if (setup.fp8 && style.dora) throw ConfigError("trainer.precision: fp8 cannot train a DoRA adapter. Use bfloat16.");
  if (drops_adapter_from_reference() && (style.dora || style.changes_embeddings())) {
    throw ConfigError(
        "trainer.reference: `base` needs a plain LoRA adapter, and this one has DoRA or trained embeddings. Use "
        "`start`.");
  }
  text = model_text(setup.architecture, config, date);
  splits = as_read = row_length ? Splits{stand_in_rows(config, text, *row_length)} : load_splits(config, text);
  if (splits.implied_chat) with_chat.prompt.chat = splits.implied_chat;
  trained.add(splits.training, rows_in_training(config, splits.training));
  for (Examples* rows : {&splits.validation, &splits.test}) *rows = trained.others_among(*rows);
  if (config.classifies() && !row_length) classes = find_classes(splits.training, config);
  for (Examples* rows : {&splits.training, &splits.validation, &splits.test}) *rows = respelled(*rows, classes, config);
  measure_pictures();
  training = packer_for(splits.training, config, setup);
  validation = packer_for(splits.validation, config, setup);
  test = packer_for(splits.test, config, setup);
  epochs = {config, training.prefixes()};
  if (row_length) return;
  if (config.trainer.objective().verdicts()) warn_of_imbalance(config.trainer.preference, splits.training);
  warn_of_unknown_labels(splits.validation, "the validation rows", classes);
  warn_of_unknown_labels(splits.test, "the test rows", classes);
  for (const Examples* rows : {&splits.training, &splits.validation, &splits.test})
    if (config.trainer.samples_answers()) Rewards::check_rows(config, *rows);
  check_plateau_split(config.trainer.learning_rate_scheduler, splits, !config.trainer.skip_all_evaluation);
  evaluation_cache = cache_for_evaluation(*this);
}

void Job::report_rows_left_out(bool begun) const {
  for (const auto& [name, set] : {std::pair{"validation", &Splits::validation}, {"test", &Splits::test}}) {
    const int64_t all = (as_read.*set).count_rows();
    const int64_t left = (splits.*set).count_rows();
    if (left == all) continue;
    if (left == 0 && !begun && !config.trainer.skip_all_evaluation) {
      throw InputError(
          "all {0} {1} rows are trained on, by this run or one that it continues, so none is left to score. Give "
          "other rows as {1}_set; or hold none out, with no such set and preprocessing.split.probabilities [1, 0, 0].",
          all, name);
    }
    log::warning(
        "{} of the {} {} rows are trained on, by this run or one that it continues, and are left out of its scores.",
        all - left, all, name);
  }
}

bool Job::changes_base() const {
  return setup.quantization && (adapter.removes() || (adapter.init == LoraInit::LoftQ && !config.quantization));
}

std::set<int32_t> find_taught_tokens(const Job& job, std::set<int32_t> earlier) {
  const Recipe recipe(job.config, job.text);
  if (!recipe.has_tokenizer()) return {};
  const Tokenizer& tokenizer = recipe.tokenizer();
  std::set<int32_t> taught = std::move(earlier);
  taught.merge(special_labels(job.splits.training, tokenizer));
  if (!job.config.trainer.samples_answers()) return taught;

  // Prompts alone have no labels, so the targets and new_tokens show what the answers should contain.
  std::vector<std::string> texts = job.config.model_parameters.new_tokens;
  for (int64_t row = 0; row < job.splits.training.size(); ++row)
    texts.push_back(PromptRow::of(job.splits.training, row).target.value_or(""));
  for (const std::string& text : texts) {
    std::ranges::copy_if(tokenizer.encode(text, Tokenizer::Specials::Omit), std::inserter(taught, taught.end()),
                         [&](int32_t id) { return tokenizer.is_special(id); });
  }
  return taught;
}

std::vector<int64_t> find_untrained_tokens(const Job& job, const WeightFiles& files) {
  const Architecture& model = job.setup.architecture;
  const AdapterLayout& layout = job.adapter.layout;
  const AdapterStyle& style = layout.style();
  const bool adapts_head = style.head || layout.has_head_lora();
  if (style.embedding && (adapts_head || style.frozen_embedding || style.scalar == ScalarUse::Reward)) return {};

  std::vector<bool> used(model.vocabulary);
  for (const int32_t id : job.splits.training.arrays().input_ids)
    if (!is_picture_token(id)) used[id] = true;
  for (const int64_t id : style.embedding_ids) used[id] = false;
  std::vector<int64_t> ids;
  for (int64_t id = 0; id < model.stored_vocabulary; ++id)
    if (used[id]) ids.push_back(id);
  const Tensor embedding = stored_embedding(files, model);
  ids = find_suspects(embedding, ids);
  files.release(embedding);
  for (const int64_t id : model.tokenizer.ids) {  // new_tokens that a pretrained adapter lacks
    if (job.config.inheritance && std::ranges::count(style.embedding_ids, id) + std::ranges::count(ids, id) == 0)
      ids.push_back(id);
  }
  if (ids.empty()) return {};
  const std::string names = keep_special(ids, model.tokenizer.folder);
  if (ids.empty()) return {};
  if (style.embedding || adapts_head) {
    throw ConfigError(
        "adapter: the rows use special tokens that the base never trained: {}. Their rows cannot be trained beside "
        "only one of embed_tokens and lm_head. Set modules_to_save to [embed_tokens, lm_head], or adapt neither.",
        names);
  }
  log::note("the rows use special tokens that the base never trained, so the adapter trains their rows too: {}.",
            names);
  return ids;
}

}  // namespace finetune
