#include "serve/openai_request.h"

#include <random>

#include "base/strings.h"
#include "data/encode/markers.h"
#include "kernels/random.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

constexpr int64_t kMostChoices = 128;
constexpr size_t kMostStopStrings = 16;
constexpr size_t kLongestStopString = 1024;

// Takes each parameter out of the body as it is read, so that what is left is what nothing honours.
class Parameters {
 public:
  explicit Parameters(OrderedJson body) : rest_(std::move(body)) {
    if (!rest_.is_object()) throw Refusal(400, "the body must be a JSON object.");
  }

  [[noreturn]] static void refuse(const std::string& name, const std::string& problem) {
    throw Refusal(400, fmt::format("`{}` {}.", name, problem), name);
  }

  OrderedJson take(const std::string& name) {
    OrderedJson value = std::move(rest_[name]);
    rest_.erase(name);
    return value;
  }

  std::optional<double> number(const std::string& name, double lowest, double highest) {
    const OrderedJson value = take(name);
    if (value.is_null()) return std::nullopt;
    if (!value.is_number() || value < lowest || value > highest)
      refuse(name, fmt::format("must be a number from {} to {}", lowest, highest));
    return value.get<double>();
  }

  std::optional<int64_t> integer(const std::string& name, int64_t lowest, int64_t highest) {
    const OrderedJson value = take(name);
    if (value.is_null()) return std::nullopt;
    if (!value.is_number_integer() || value.get<int64_t>() < lowest || value.get<int64_t>() > highest) {
      refuse(name, fmt::format("must be a whole number from {} to {}", lowest, highest));
    }
    return value.get<int64_t>();
  }

  bool flag(const std::string& name, bool otherwise = false) {
    const OrderedJson value = take(name);
    if (!value.is_null() && !value.is_boolean()) refuse(name, "must be true or false");
    return value.is_null() ? otherwise : value.get<bool>();
  }

  // But for those that change no answer, and those at a value that changes none.
  void refuse_the_rest() const {
    static const Json idle =
        Json::parse(R"({"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "echo": false,
        "best_of": 1, "suffix": "", "store": false, "response_format": {"type": "text"}, "modalities": ["text"]})");
    constexpr std::array kLabels = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"};
    for (const auto& [name, value] : rest_.items()) {
      if (value.is_null() || std::ranges::count(kLabels, name) > 0 ||
          (idle.contains(name) && idle[name] == Json(value)))
        continue;
      throw Refusal(400,
                    fmt::format("`{}` is not supported{}. Leave it out.", name,
                                idle.contains(name) ? ", except as " + idle[name].dump() : ""),
                    name, "unsupported_parameter");
    }
  }

 private:
  OrderedJson rest_;
};

// The run's own settings, unless the client gives a temperature or a top_p: then only what it gives.
Sampling read_sampling(Parameters& parameters, const GenerationConfig& own) {
  const std::optional<double> temperature = parameters.number("temperature", 0, 2);
  const std::optional<double> top_p = parameters.number("top_p", 0, 1);
  Sampling sampling = temperature || top_p
                          ? Sampling{temperature.value_or(1), 0, top_p.value_or(1), own.repetition_penalty}
                          : Sampling::of(own);
  sampling.top_k = parameters.integer("top_k", 0, INT32_MAX).value_or(sampling.top_k);
  sampling.repetition_penalty =
      parameters.number("repetition_penalty", 0.01, 100).value_or(sampling.repetition_penalty);
  return sampling;
}

std::vector<std::string> read_stop_strings(const OrderedJson& given) {
  std::vector<std::string> all;
  for (const OrderedJson& one : given) {  // which is the string itself, if it is no list
    const size_t size = one.is_string() ? one.get_ref<const std::string&>().size() : 0;
    if (given.is_object() || size == 0 || size > kLongestStopString || all.size() == kMostStopStrings) {
      Parameters::refuse(
          "stop", fmt::format("must be up to {} strings, of 1 to {} bytes", kMostStopStrings, kLongestStopString));
    }
    all.push_back(one);
  }
  return all;
}

TokenIds read_chat_prompt(Parameters& parameters, OpenAiRequest& request) {
  ChatCells cells{parameters.take("messages"), parameters.take("tools"), {}, parameters.take("chat_template_kwargs")};
  if (!cells.turns.is_array() || cells.turns.empty()) Parameters::refuse("messages", "must be a list of messages");
  const OrderedJson choice = parameters.take("tool_choice");
  if (!choice.is_null() && choice != "auto" && choice != "none") {
    Parameters::refuse("tool_choice", "must be `auto` or `none`: an answer cannot be forced to be a call");
  }
  if (choice == "none") cells.tools = nullptr;
  request.has_tools = !cells.tools.empty();
  request.one_call_only = !parameters.flag("parallel_tool_calls", true);
  try {
    return request.prompter().from_conversation(cells);
  } catch (const InputError& error) {
    throw Refusal(400, error.what(), "messages");
  }
}

// A text, token ids, or a list of either.
std::vector<TokenIds> read_text_prompts(OrderedJson given, const ServedModel& model) {
  if (!given.is_array() || given.empty() || given[0].is_number()) given = OrderedJson::array({given});
  const Markers markers(model.prompter().recipe());
  const auto is_id = [&](const OrderedJson& id) {
    return id.is_number_integer() && id >= 0 && id < model.vocabulary();
  };
  std::vector<TokenIds> prompts;
  for (const OrderedJson& one : given) {
    if (one.is_string()) {
      prompts.push_back(
          markers.opened(model.prompter().tokenizer().encode(one.get<std::string>(), Tokenizer::Specials::Omit))
              .input_ids);
    } else if (one.is_array() && std::all_of(one.begin(), one.end(), is_id)) {
      prompts.push_back(one);
    } else {
      Parameters::refuse("prompt",
                         fmt::format("must be a text, token ids below {}, or a list of either", model.vocabulary()));
    }
  }
  return prompts;
}

}  // namespace

const ServedModel& find_model(const Service& service, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& model : service.models()) {
    if (model->name() == name) return *model;
    names.push_back(model->name());
  }
  throw Refusal(404, fmt::format("there is no model `{}`. The models are {}.", utf8_prefix(name, 200), join(names)),
                "model", "model_not_found");
}

OpenAiRequest::OpenAiRequest(const Service& service, const OrderedJson& body, bool chat) : chat(chat) {
  Parameters parameters(body);
  const OrderedJson name = parameters.take("model");
  if (!name.is_string()) Parameters::refuse("model", "is required. /v1/models lists them");
  model = &find_model(service, name);
  if (model->kind() == ServedModel::Kind::Reward)
    Parameters::refuse("model", "is a reward model, which scores answers at /predict");

  Sampling sampling = read_sampling(parameters, model->config().generation);
  if (!chat) alternatives = parameters.integer("logprobs", 0, kMostAlternatives);
  if (chat && parameters.flag("logprobs"))
    alternatives = parameters.integer("top_logprobs", 0, kMostAlternatives).value_or(0);
  sampling.log_probabilities = alternatives.has_value();
  if (alternatives && model->kind() == ServedModel::Kind::Classifier) {
    Parameters::refuse("logprobs", "is not for a classifier, whose probabilities are at /predict");
  }
  stop_strings = read_stop_strings(parameters.take("stop"));
  streams = parameters.flag("stream");
  if (const OrderedJson options = parameters.take("stream_options"); !options.is_null())
    streams_usage = Parameters(options).flag("include_usage");
  std::optional<int64_t> max_tokens = parameters.integer("max_tokens", 1, INT32_MAX);
  if (const auto newer = parameters.integer("max_completion_tokens", 1, INT32_MAX)) max_tokens = newer;
  const int64_t count = parameters.integer("n", 1, kMostChoices).value_or(1);
  const uint64_t seed = parameters.integer("seed", INT64_MIN, INT64_MAX).value_or(std::random_device()());

  const std::vector<TokenIds> prompts =
      chat ? std::vector(1, read_chat_prompt(parameters, *this)) : read_text_prompts(parameters.take("prompt"), *model);
  parameters.refuse_the_rest();
  if (std::ssize(prompts) * count > kMostChoices)
    Parameters::refuse("prompt", fmt::format("times `n` may be {} at most", kMostChoices));
  for (const TokenIds& prompt : prompts) {
    prompt_tokens += std::ssize(prompt);
    for (int64_t i = 0; i < count; ++i)
      requests.push_back(make_request(*model, prompt, max_tokens, sampling, kernels::hash_combine(seed, i)));
  }
}

}  // namespace finetune
