#include <deque>
#include <list>

#include "data/order.h"
#include "engine/micro_batch_runner.h"
#include "engine/setup.h"
#include "objective/evaluation.h"
#include "serve/service.h"
#include "text/tokenizer.h"
#include "text/tool_calls.h"

namespace finetune {
namespace {

// The plan's micro-batch is sized for the longest prompt. Filling it with short rows would only keep other clients
// waiting longer.
constexpr int64_t kUsualMicroBatchTokens = 2048;

Config config_for_serving(Config config, Variant variant) {
  config.trainer.preference.rejected_column.clear();
  if (variant == Variant::Tuned) return config;
  if (config.output_feature) config.output_feature->category = false;
  config.trainer.type = TrainerType::Finetune;
  return config;
}

// A base that has a chat template uses the template unchanged, whatever the format of the run's rows.
Config config_for_chat(Config config, Variant variant, const ModelText& text) {
  if (variant == Variant::Tuned || !has_chat_template(text)) return config;
  config.prompt = {.chat = ChatConfig{"messages"}};
  return config;
}

// Even a JSON value without text costs memory, and makes a template write something.
constexpr size_t kBytesPerValue = 16;
// Where all tokens are short, this allows for keys and for what a template leaves out.
constexpr size_t kLeastBytesPerToken = 32;

size_t weigh_json(const OrderedJson& value, bool with_text) {
  size_t bytes = kBytesPerValue;
  if (value.is_string() && with_text) bytes += value.get_ref<const std::string&>().size();
  if (!value.is_structured()) return bytes;
  for (auto member = value.begin(); member != value.end(); ++member)
    bytes += (value.is_object() ? member.key().size() : 0) + weigh_json(*member, with_text);
  return bytes;
}

}  // namespace

// Scores rows with a classifier or a reward model, one micro-batch at a time. Clients take turns, and a micro-batch has
// the rows of one client. All ranks make the same calls.
class Scorer {
 public:
  Scorer(const TrainedRun& run, const Placement& place, int64_t longest_prompt, BaseCache& bases, int64_t later_models)
      : classes_(run.config().classifies() ? run.classes() : Classes()),
        loaded_(run, Variant::Tuned, place, longest_prompt + longest_class(classes_), bases, {.models = later_models}),
        runner_(loaded_.model(), place, loaded_.plan(), [] { return false; }) {}

  const Classes& classes() const { return classes_; }  // empty for a reward model
  bool idle() const { return clients_.empty(); }

  // A client's requests are submitted together. Only their prompts are used.
  void submit(Generator::Request request) {
    if (idle() || clients_.back().id != request.client) clients_.push_back({request.client});
    clients_.back().rows.push_back({std::move(request.prompt), {{request.id}}, std::move(request.pictures)});
  }

  void cancel_client(int64_t client) {
    clients_.remove_if([&](const Client& one) { return one.id == client; });
  }

  void add_load(ServedModel::Load& total) const {
    total.computed_tokens += computed_tokens_;
    for (const Client& client : clients_) total.waiting += std::ssize(client.rows);
  }

  // Returns the rows that the micro-batch finished: a row with many labels may take several. Must not be idle.
  std::vector<ServedModel::Progress> step() {
    // The last client goes to the back only now, behind clients that arrived during its micro-batch.
    if (clients_.front().id == last_client_) clients_.splice(clients_.end(), clients_, clients_.begin());
    Client& client = clients_.front();
    last_client_ = client.id;

    const Packer packer = packer_for(next_examples(client), loaded_.config(), loaded_.model().setup());
    const auto all = ascending(packer.examples().size());
    const auto fits = [&](int64_t last) {
      return packer.tokens(std::span(all).first(last + 1)) <= loaded_.plan().micro_batch_tokens();
    };
    const std::span<const int64_t> chosen(all.begin(), std::ranges::partition_point(all, fits));
    computed_tokens_ += packer.tokens(chosen);

    std::vector<ServedModel::Progress> finished;
    const ValuesByExample values = runner_.score(packer, chosen, ForwardMode::evaluation()).value();
    for (const int64_t example : chosen) {
      ServedModel::Progress& row = client.rows.front().so_far;
      row.scores.push_back(classes_.empty() ? values.at(example).scalars.front()
                                            : total_of(values.at(example).log_probabilities));
      if (row.scores.size() < classes_.size()) continue;
      const bool finite = std::ranges::all_of(row.scores, [](double score) { return std::isfinite(score); });
      row.status = finite ? Generator::Status::Stopped : Generator::Status::NotFinite;
      finished.push_back(std::move(row));
      client.rows.pop_front();
    }
    if (client.rows.empty()) clients_.pop_front();
    return finished;
  }

 private:
  struct Row {
    TokenIds prompt;
    ServedModel::Progress so_far;  // with each label's log-likelihood, or the one reward
    Pictures pictures;
  };
  struct Client {
    int64_t id;
    std::deque<Row> rows;
  };

  // About a micro-batch of examples, counting a row's prompt once for all its labels.
  Examples next_examples(const Client& client) const {
    ExamplesBuilder examples;
    int64_t tokens = 0;
    for (const auto& [prompt, so_far, pictures] : client.rows) {
      if (tokens > 0 && tokens + std::ssize(prompt) > kUsualMicroBatchTokens) break;
      tokens += std::ssize(prompt);
      if (classes_.empty()) examples.add({prompt, prompt});
      auto label = std::next(classes_.begin(), std::ssize(so_far.scores));
      for (; label != classes_.end() && tokens <= loaded_.plan().micro_batch_tokens(); ++label) {
        add_answered(prompt, label->second, examples);
        tokens += std::ssize(label->second);
      }
      if (label != classes_.end()) break;
    }
    return std::move(examples).finish();
  }

  Classes classes_;
  LoadedModel loaded_;
  MicroBatchRunner runner_;
  std::list<Client> clients_;  // in the order of their turns
  int64_t last_client_ = -1;
  int64_t computed_tokens_ = 0;
};

ServedModel::ServedModel(const TrainedRun& run, Variant variant, const Placement& place, const ServeSettings& settings,
                         BaseCache& bases, int64_t later_models)
    : name_(variant == Variant::Base ? "base" : run.name()),
      text_(run.text()),
      config_(config_for_serving(run.config(), variant)),
      chat_config_(config_for_chat(config_, variant, text_)),
      prompter_(config_, text_, run.taught_tokens()),
      chat_prompter_(chat_config_, text_, run.taught_tokens()),
      max_length_(std::min(settings.max_length, prompter_.context())) {
  text_.pictures->take_only_requests();
  for (const std::string_view marker : {kCallOpen, kCallClose}) {
    const TokenIds ids = chat_prompter_.tokenizer().encode(marker, Tokenizer::Specials::Omit);
    chat_prompter_.show_too({ids.begin(), ids.end()});
  }
  for (int32_t id = 0; id < vocabulary(); ++id)
    longest_token_ = std::max(longest_token_, prompter_.tokenizer().token_bytes(id).bytes.size());
  if (config_.classifies() || config_.trainer.objective().reward_model()) {
    kind_ = config_.classifies() ? Kind::Classifier : Kind::Reward;
    scorer_ = std::make_shared<Scorer>(run, place, max_length_, bases, later_models);
  } else {
    const CacheSize cache{settings.batch_size, max_length_, settings.batch_size * max_length_};
    loaded_.emplace(run, variant, place, max_length_, bases, LaterUse{cache, later_models, later_models + 2});
  }
}

void ServedModel::take_cache(const ServeSettings& settings, int64_t shares) {
  if (!loaded_) return;
  stop_ids_ = prompter_.stop_ids();
  for (const int32_t id : chat_prompter_.stop_ids()) stop_ids_.push_back(id);
  generator_.emplace(BorrowedModel{loaded_->model(), loaded_->plan(), loaded_->place(), config_.trainer.deterministic},
                     stop_ids_, CacheSize{settings.batch_size, max_length_}, shares);
}

GrammarCompiler& ServedModel::grammars(bool chat) const {
  const size_t which = chat ? 1 : 0;
  std::call_once(grammars_made_[which],
                 [&] { grammars_[which].emplace(chat ? chat_prompter_ : prompter_, stop_ids_); });
  return grammars_[which].value();
}

const Classes& ServedModel::classes() const { return scorer_->classes(); }

bool ServedModel::idle() const { return scorer_ ? scorer_->idle() : generator_->idle(); }

void ServedModel::submit(Generator::Request request) {
  scorer_ ? scorer_->submit(std::move(request)) : generator_->submit(std::move(request));
}

std::vector<ServedModel::Progress> ServedModel::step() {
  if (scorer_) return scorer_->step();
  std::vector<Progress> progress;
  for (Generator::Progress& token : generator_->step()) progress.push_back({std::move(token)});
  return progress;
}

void ServedModel::cancel(int64_t id) { generator_->cancel(id); }

void ServedModel::cancel_client(int64_t client) {
  scorer_ ? scorer_->cancel_client(client) : generator_->cancel_client(client);
}

void ServedModel::add_load(Load& total) const {
  if (scorer_) return scorer_->add_load(total);
  total.running += generator_->running();
  total.waiting += generator_->waiting();
  total.computed_tokens += generator_->computed_tokens();
}

bool cuts_text(const ServedModel& model, const Prompter& prompter) {
  const std::optional<FeatureConfig>& input = prompter.recipe().config().input_feature;
  return model.kind() == ServedModel::Kind::Reward || (input && input->max_sequence_length);
}

OrderedJson without_pictures(OrderedJson turns) {
  constexpr size_t kBytesPerPicture = 64 * kLeastBytesPerToken;
  for (OrderedJson& turn : turns) {
    if (!turn.contains("content") || !holds_parts(turn)) continue;
    for (OrderedJson& part : turn["content"])
      if (is_picture_part(part)) part = std::string(kBytesPerPicture, ' ');
  }
  return turns;
}

void check_before_tokenising(const ServedModel& model, const OrderedJson& given, const std::string& name,
                             bool text_is_cut, size_t copies) {
  const size_t most = model.max_length() * std::max(model.longest_token(), kLeastBytesPerToken);
  if (copies * weigh_json(given, !text_is_cut) <= most) return;
  throw Refusal(
      400,
      fmt::format("{} is too long for the maximum context length, which is {} tokens (--max_length). Shorten it.", name,
                  model.max_length()),
      {}, "context_length_exceeded");
}

Generator::Request make_request(const ServedModel& model, TokenIds prompt, std::optional<int64_t> max_tokens,
                                const Sampling& sampling, uint64_t seed) {
  const int64_t tokens_left = model.max_length() - std::ssize(prompt);
  if (prompt.empty()) throw Refusal(400, "the prompt has no tokens. Give it some text.", "prompt");
  if (tokens_left < max_tokens.value_or(1)) {
    throw Refusal(
        400,
        fmt::format("the prompt has {} tokens{}, and the maximum context length is {} (--max_length). Shorten it.",
                    prompt.size(), max_tokens ? fmt::format(" and the answer may have {}", *max_tokens) : "",
                    model.max_length()),
        {}, "context_length_exceeded");
  }
  return {0, std::move(prompt), max_tokens.value_or(model.config().generation.max_new_tokens.value_or(tokens_left)),
          sampling, seed};
}

}  // namespace finetune
