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
  if (config_.classifies()) {
    kind_ = Kind::Classifier;
    classifier_.emplace(run, variant, place, max_length_, bases);
  } else if (config_.trainer.type == TrainerType::Reward) {
    kind_ = Kind::Reward;
    reward_.emplace(run, place, max_length_, bases);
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

std::vector<Json> ServedModel::predict(std::span<const TokenIds> prompts) {
  std::vector<Json> predictions;
  if (reward_) {
    for (const double score : reward_->score(prompts)) predictions.push_back({{"score", score}});
    return predictions;
  }
  for (const auto& [label, probabilities] : classifier_.value()(prompts)) {
    predictions.push_back({{"response", label}, {"probabilities", probabilities}});
  }
  return predictions;
}

}  // namespace finetune
