#include <random>

#include "base/strings.h"
#include "data/encode/encoder.h"
#include "grammar/answer_format.h"
#include "kernels/random.h"
#include "serve/answers.h"
#include "text/chat.h"

namespace finetune {
namespace {

constexpr int64_t kMostChoices = 128;
constexpr size_t kMostStopStrings = 16;
constexpr size_t kLongestStopString = 1024;

// Records which parameters have been read, so that the unsupported rest can be refused.
class Parameters {
 public:
  explicit Parameters(const OrderedJson& object) : object_(object) {}

  [[noreturn]] static void refuse(const std::string& name, const std::string& problem) {
    throw Refusal(400, fmt::format("`{}` {}.", name, problem), name);
  }

  // Null if the parameter is absent.
  const OrderedJson& take(const std::string& name) {
    static const OrderedJson absent;
    taken_.insert(name);
    const auto found = object_.find(name);
    return found == object_.end() ? absent : *found;
  }

  template <typename T>
  std::optional<T> number(const std::string& name, T lowest, T highest) {
    constexpr bool kWhole = std::is_integral_v<T>;
    const OrderedJson& value = take(name);
    if (value.is_null()) return std::nullopt;
    if (!(kWhole ? value.is_number_integer() : value.is_number()) || value.get<T>() < lowest ||
        value.get<T>() > highest)
      refuse(name, fmt::format("must be a {}number from {} to {}", kWhole ? "whole " : "", lowest, highest));
    return value.get<T>();
  }

  bool flag(const std::string& name, bool otherwise = false) {
    const OrderedJson& value = take(name);
    if (!value.is_null() && !value.is_boolean()) refuse(name, "must be true or false");
    return value.is_null() ? otherwise : value.get<bool>();
  }

  // Refuses the parameters that were not read, except labels and values that change no answer.
  void refuse_the_rest() const {
    static const Json idle =
        Json::parse(R"({"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "echo": false,
        "best_of": 1, "suffix": "", "store": false, "modalities": ["text"]})");
    constexpr std::array kLabels = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"};
    for (const auto& [name, value] : object_.items()) {
      if (value.is_null() || taken_.contains(name) || std::ranges::count(kLabels, name) > 0 ||
          (idle.contains(name) && idle[name] == Json(value)))
        continue;
      throw Refusal(400,
                    fmt::format("`{}` is not supported{}. Leave it out.", name,
                                idle.contains(name) ? ", except as " + idle[name].dump() : ""),
                    name, "unsupported_parameter");
    }
  }

 private:
  const OrderedJson& object_;
  std::set<std::string> taken_;
};

// The run's own settings, unless the client gives a temperature or a top_p: then only the client's settings.
Sampling read_sampling(Parameters& parameters, const GenerationConfig& own) {
  const std::optional<double> temperature = parameters.number<double>("temperature", 0, 2);
  const std::optional<double> top_p = parameters.number<double>("top_p", 0, 1);
  Sampling sampling = temperature || top_p
                          ? Sampling{temperature.value_or(1), 0, top_p.value_or(1), own.repetition_penalty}
                          : Sampling::of(own);
  sampling.top_k = parameters.number<int64_t>("top_k", 0, INT32_MAX).value_or(sampling.top_k);
  sampling.repetition_penalty =
      parameters.number<double>("repetition_penalty", 0.01, 100).value_or(sampling.repetition_penalty);
  return sampling;
}

std::vector<std::string> read_stop_strings(const OrderedJson& given) {
  std::vector<std::string> all;
  for (const OrderedJson& one : given) {  // a lone string iterates as itself
    const size_t size = one.is_string() ? one.get_ref<const std::string&>().size() : 0;
    if (given.is_object() || size == 0 || size > kLongestStopString || all.size() == kMostStopStrings) {
      Parameters::refuse(
          "stop", fmt::format("must be up to {} strings, of 1 to {} bytes", kMostStopStrings, kLongestStopString));
    }
    all.push_back(one);
  }
  return all;
}

std::optional<int64_t> read_alternatives(Parameters& parameters, bool chat) {
  if (!chat) return parameters.number<int64_t>("logprobs", 0, kMostAlternatives);
  const std::optional<int64_t> count = parameters.number<int64_t>("top_logprobs", 0, kMostAlternatives);
  if (parameters.flag("logprobs")) return count.value_or(0);
  if (count)
    Parameters::refuse("top_logprobs", "needs `logprobs` to be true. Set `logprobs`, or leave `top_logprobs` out");
  return std::nullopt;
}

ChatCells read_chat(Parameters& parameters, OpenAiRequest& request) {
  const auto take = [&](const char* name) -> const OrderedJson& {
    const OrderedJson& value = parameters.take(name);
    check_before_tokenising(*request.model, name == std::string_view("messages") ? without_pictures(value) : value,
                            fmt::format("`{}`", name), cuts_text(*request.model, request.prompter()));
    return value;
  };
  ChatCells cells{take("messages"), take("tools"), {}, take("chat_template_kwargs")};
  if (!cells.turns.is_array() || cells.turns.empty()) Parameters::refuse("messages", "must be a list of messages");
  const std::optional<ChatConfig>& chat = request.prompter().recipe().config().prompt.chat;
  if (chat && chat->user) {  // the variables fill the other columns of the user's template
    check_before_tokenising(*request.model, cells.variables, "`chat_template_kwargs`, in every turn,",
                            /*text_is_cut=*/false, cells.turns.size());
  }
  const OrderedJson& choice = parameters.take("tool_choice");
  if (choice == "none") cells.tools = nullptr;
  request.tools = cells.tools;
  request.one_call_only = !parameters.flag("parallel_tool_calls", true);
  return cells;
}

// Most templates print any role unchanged, so a mistyped role would make a turn that the model has never seen.
void check_roles(const OrderedJson& turns, const Recipe& recipe) {
  const std::string source = recipe.config().prompt.chat ? recipe.chat_template().sole_source().value_or("") : "";
  const auto quotes = [&](const std::string& role, char quote) {
    return source.find(quote + role + quote) != std::string::npos;
  };
  std::set<std::string> known = {"system", "user", "assistant", "tool"};
  const Conversation conversation = read_conversation({turns});
  for (size_t turn = 0; turn < conversation.messages.size(); ++turn) {
    const std::string role = conversation.messages[turn]["role"];
    if (!known.insert(role).second || (!role.empty() && (quotes(role, '"') || quotes(role, '\'')))) continue;
    throw InputError("turn {}: the role `{}` is unknown. Use system, developer, user, assistant or tool.", turn + 1,
                     utf8_prefix(role, 60));
  }
}

// The parameter at fault is the one without which the prompt can be made.
TokenIds encode_chat(ChatCells cells, const Prompter& prompter, Pictures& pictures) {
  const auto failure_of = [](const auto& work) -> std::optional<std::string> {
    try {
      work();
      return std::nullopt;
    } catch (const InputError& error) {
      return error.what();
    }
  };
  TokenIds prompt;
  const auto encode = [&] { prompt = prompter.from_conversation(cells, &pictures); };
  if (const auto failure = failure_of([&] { check_roles(cells.turns, prompter.recipe()); }))
    throw Refusal(400, *failure, "messages");
  std::optional<std::string> failure = failure_of(encode);
  if (!failure) return prompt;
  for (const auto& [name, value] : {std::pair{"chat_template_kwargs", &cells.variables}, {"tools", &cells.tools}}) {
    if (std::exchange(*value, nullptr).is_null()) continue;
    const std::optional<std::string> without = failure_of(encode);
    if (!without) throw Refusal(400, fmt::format("`{}`: {}", name, *failure), name);
    failure = without;
  }
  throw Refusal(400, *failure, "messages");
}

// A text, token ids, or a list of either.
std::vector<const OrderedJson*> list_prompts(const OrderedJson& given) {
  if (!given.is_array() || given.empty() || given[0].is_number()) return {&given};
  std::vector<const OrderedJson*> prompts;
  for (const OrderedJson& one : given) prompts.push_back(&one);
  return prompts;
}

TokenIds encode_text(const OrderedJson& given, const ServedModel& model) {
  const auto is_id = [&](const OrderedJson& id) {
    return id.is_number_integer() && id >= 0 && id < model.vocabulary();
  };
  if (given.is_array() && std::all_of(given.begin(), given.end(), is_id)) return given;
  if (!given.is_string()) {
    Parameters::refuse("prompt",
                       fmt::format("must be a text, token ids below {}, or a list of either", model.vocabulary()));
  }
  check_before_tokenising(model, given, "`prompt`");
  const Prompter& prompter = model.prompter();
  return Markers(prompter.recipe())
      .opened(prompter.tokenizer().encode(given.get_ref<const std::string&>(), Tokenizer::Specials::Omit))
      .input_ids;
}

// Calls can be told from reasoning only where its tags are in the text, or end the prompt.
void watch_reasoning(std::span<const int32_t> prompt, OpenAiRequest& request) {
  constexpr size_t kLastTokens = 16;
  const Tokenizer& tokenizer = request.prompter().tokenizer();
  for (const std::string_view tag : {kReasoningOpen, kReasoningClose}) {
    for (const int32_t id : tokenizer.encode(tag, Tokenizer::Specials::Omit)) request.text_rules.also_shown.insert(id);
  }
  std::string end;
  for (const int32_t id : prompt.last(std::min(prompt.size(), kLastTokens))) end += tokenizer.token_bytes(id).bytes;
  request.starts_in_reasoning = trim(end).ends_with(kReasoningOpen);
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
  const OrderedJson& name = parameters.take("model");
  if (!name.is_string()) Parameters::refuse("model", "is required. /v1/models lists them");
  model = &find_model(service, name);
  if (model->kind() == ServedModel::Kind::Reward)
    Parameters::refuse("model", "is a reward model, which scores answers at /predict");

  Sampling sampling = read_sampling(parameters, model->config().generation);
  alternatives = read_alternatives(parameters, chat);
  sampling.log_probabilities = alternatives.has_value();
  if (alternatives && model->kind() == ServedModel::Kind::Classifier) {
    Parameters::refuse("logprobs", "is not for a classifier, whose probabilities are at /predict");
  }
  text_rules = {read_stop_strings(parameters.take("stop")), /*continues_prompt=*/!chat};
  streams = parameters.flag("stream");
  const OrderedJson& options = parameters.take("stream_options");
  if (!options.is_null() && !options.is_object()) Parameters::refuse("stream_options", "must be an object");
  streams_usage = Parameters(options).flag("include_usage");
  std::optional<int64_t> max_tokens = parameters.number<int64_t>("max_tokens", 1, INT32_MAX);
  if (const auto newer = parameters.number<int64_t>("max_completion_tokens", 1, INT32_MAX)) max_tokens = newer;
  const int64_t count = parameters.number<int64_t>("n", 1, kMostChoices).value_or(1);
  const uint64_t seed = parameters.number<int64_t>("seed", INT64_MIN, INT64_MAX).value_or(std::random_device()());

  const OrderedJson& response_format = parameters.take("response_format");
  Grammar grammar;
  Pictures pictures;
  const auto add = [&](TokenIds prompt) {
    if (grammar && chat) skip_reasoning({&prompt, 1}, prompter());
    prompt_tokens += std::ssize(prompt);
    for (int64_t i = 0; i < count; ++i) {
      requests.push_back(make_request(*model, prompt, max_tokens, sampling, kernels::hash_combine(seed, i)));
      requests.back().grammar = grammar;
      requests.back().pictures = pictures;
    }
  };
  if (chat) {
    ChatCells cells = read_chat(parameters, *this);
    parameters.refuse_the_rest();
    TokenIds prompt = encode_chat(std::move(cells), prompter(), pictures);
    grammar = hold_to_format(*this, response_format, parameters.take("tool_choice"));
    add(std::move(prompt));
    if (!tools.empty()) watch_reasoning(requests.front().prompt, *this);
    return;
  }
  const std::vector<const OrderedJson*> prompts = list_prompts(parameters.take("prompt"));
  parameters.refuse_the_rest();
  if (std::ssize(prompts) * count > kMostChoices)
    Parameters::refuse("prompt", fmt::format("times `n` may be {} at most", kMostChoices));
  grammar = hold_to_format(*this, response_format, nullptr);
  for (const OrderedJson* prompt : prompts) add(encode_text(*prompt, *model));
}

}  // namespace finetune
