#include "serve/served_model.h"

#include "text/tokenizer.h"

namespace finetune {
namespace {

Config config_for_serving(Config config, Variant variant) {
  config.trainer.preference.rejected_column.clear();
  if (variant == Variant::Tuned) return config;
  if (config.output_feature) config.output_feature->category = false;
  config.trainer.type = TrainerType::Finetune;
  return config;
}

// A base that has a chat template uses that as it is, whatever the run's rows were like.
Config config_for_chat(Config config, Variant variant, const ModelText& text) {
  if (variant == Variant::Tuned || !has_chat_template(text)) return config;
  config.prompt = {.chat = ChatConfig{"messages"}};
  return config;
}

}  // namespace

ServedModel::ServedModel(const TrainedRun& run, Variant variant, const Placement& place, const ServeSettings& settings,
                         BaseCache& bases)
    : name_(variant == Variant::Base ? "base" : run.name()),
      text_(run.text()),
      config_(config_for_serving(run.config(), variant)),
      chat_config_(config_for_chat(config_, variant, text_)),
      prompter_(config_, text_, run.taught_tokens()),
      chat_prompter_(chat_config_, text_, run.taught_tokens()),
      max_length_(std::min(settings.max_length, prompter_.context())) {
  for (const char* marker : {"<tool_call>", "</tool_call>"}) {
    const TokenIds ids = chat_prompter_.tokenizer().encode(marker, Tokenizer::Specials::Omit);
    chat_prompter_.show_too({ids.begin(), ids.end()});
  }
  for (int32_t id = 0; id < vocabulary(); ++id)
    longest_token_ = std::max(longest_token_, prompter_.tokenizer().token_bytes(id).bytes.size());
  if (config_.classifies() || config_.trainer.objective().reward_model()) {
    kind_ = config_.classifies() ? Kind::Classifier : Kind::Reward;
    scorer_.emplace(run, place, max_length_, bases);
  } else {
    loaded_.emplace(run, variant, place, max_length_, bases);
  }
}

void ServedModel::take_cache(const ServeSettings& settings, int64_t shares) {
  if (!loaded_) return;
  TokenIds stop_ids = prompter_.stop_ids();
  for (const int32_t id : chat_prompter_.stop_ids()) stop_ids.push_back(id);
  generator_.emplace(BorrowedModel{loaded_->model(), loaded_->plan(), loaded_->place(), config_.trainer.deterministic},
                     stop_ids, CacheSize{settings.batch_size, max_length_}, shares);
}

void ServedModel::submit(Generator::Request request) {
  scorer_ ? scorer_->submit(std::move(request)) : generator_.value().submit(std::move(request));
}

std::vector<ServedModel::Progress> ServedModel::step() {
  std::vector<Progress> progress;
  if (generator_) {
    for (Generator::Progress& token : generator_->step()) progress.push_back({std::move(token)});
    return progress;
  }
  for (auto& [id, scores] : scorer_.value().step()) {
    const bool finite = std::ranges::all_of(scores, [](double score) { return std::isfinite(score); });
    progress.push_back(
        {{id, {}, finite ? Generator::Status::Stopped : Generator::Status::NotFinite}, std::move(scores)});
  }
  return progress;
}

void ServedModel::cancel(int64_t id) { generator_.value().cancel(id); }

void ServedModel::cancel_client(int64_t client) {
  scorer_ ? scorer_->cancel_client(client) : generator_.value().cancel_client(client);
}

ServedModel::Load ServedModel::load() const {
  if (scorer_) return {0, scorer_->waiting(), scorer_->computed_tokens()};
  const Generator& generator = generator_.value();
  return {generator.running(), generator.waiting(), generator.computed_tokens()};
}

}  // namespace finetune
