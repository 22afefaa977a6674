#include "serve/answers.h"

#include <bit>

#include "base/strings.h"
#include "base/unicode.h"
#include "objective/evaluation.h"

namespace finetune {
namespace {

constexpr std::string_view kCallOpen = "<tool_call>";
constexpr std::string_view kCallClose = "</tool_call>";
constexpr std::string_view kPythonTag = "<|python_tag|>";
constexpr std::string_view kSpaces = " \t\r\n";

// Where JSON at the text's start has surely ended: at the first `end` that is outside its strings. A backslash outside
// a string is not JSON either, and stopping there keeps the search linear in a text of many broken calls.
size_t json_end(std::string_view text, char end) {
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (!in_string && (text[i] == end || text[i] == '\\')) return i;
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\') ++i;
  }
  return text.size();
}

std::optional<ToolCall> read_tool_call(std::string_view text) try {
  const OrderedJson call = parse_ordered_json(text, "a call");
  const char* key = call.contains("arguments") ? "arguments" : "parameters";
  if (!call.contains("name") || !call["name"].is_string() || !call.contains(key)) return std::nullopt;
  return ToolCall{call["name"], json_as_text(call[key])};
} catch (const InputError&) {
  return std::nullopt;
}

// Llama 3's answer is nothing but {"name", "parameters"}, or several with semicolons between them.
std::vector<ToolCall> read_bare_calls(std::string_view text) {
  text = trim(text);
  if (text.starts_with(kPythonTag)) text = trim(text.substr(kPythonTag.size()));
  std::vector<ToolCall> calls;
  while (!text.empty()) {
    const size_t end = json_end(text, ';');
    const std::optional<ToolCall> call = read_tool_call(text.substr(0, end));
    if (!call) return {};
    calls.push_back(*call);
    text.remove_prefix(end);
    if (text.starts_with(';')) text = trim(text.substr(1));
  }
  return calls;
}

struct TaggedCall {
  ToolCall call;
  size_t begin;
  size_t end;
};

// The call whose opening tag is at `begin`. The answer's end may stand for its closing tag.
std::optional<TaggedCall> read_tagged_call(std::string_view text, size_t begin) {
  const std::string_view rest = text.substr(begin + kCallOpen.size());
  const size_t size = json_end(rest, '<');
  if (size < rest.size() && !rest.substr(size).starts_with(kCallClose)) return std::nullopt;
  const std::optional<ToolCall> call = read_tool_call(rest.substr(0, size));
  if (!call) return std::nullopt;
  return TaggedCall{*call, begin, std::min(begin + kCallOpen.size() + size + kCallClose.size(), text.size())};
}

std::vector<TaggedCall> find_tagged_calls(std::string_view text, bool reasoning) {
  std::vector<TaggedCall> calls;
  for (size_t at = 0; (at = text.find('<', at)) != std::string_view::npos;) {
    const std::string_view rest = text.substr(at);
    if (rest.starts_with(kReasoningOpen)) reasoning = true;
    // A closing tag with no opening one shows that the answer began with reasoning.
    if (rest.starts_with(kReasoningClose) && !std::exchange(reasoning, false)) calls.clear();
    const auto call = !reasoning && rest.starts_with(kCallOpen) ? read_tagged_call(text, at) : std::nullopt;
    if (call) calls.push_back(*call);
    at = call ? call->end : at + 1;
  }
  return calls;
}

}  // namespace

ParsedAnswer parse_tool_calls(std::string_view text, bool starts_in_reasoning) {
  ParsedAnswer parsed;
  if (!starts_in_reasoning) parsed.calls = read_bare_calls(text);
  if (!parsed.calls.empty()) return parsed;
  size_t copied = 0;
  for (const auto& [call, begin, end] : find_tagged_calls(text, starts_in_reasoning)) {
    parsed.content += text.substr(copied, begin - copied);
    parsed.calls.push_back(call);
    copied = end;
  }
  parsed.content += text.substr(copied);
  if (!parsed.calls.empty()) parsed.content.erase(parsed.content.find_last_not_of(kSpaces) + 1);
  return parsed;
}

size_t ContentWatch::sure_bytes(std::string_view text) {
  for (; read_ < text.size(); ++read_) {
    const std::string_view rest = text.substr(read_);
    const auto may_open = [&](std::string_view tag) { return rest.starts_with(tag) || tag.starts_with(rest); };
    const bool may_be_bare_call = sure_ == 0 && (rest.starts_with('{') || may_open(kPythonTag));
    if (!reasoning_ && (may_be_bare_call || may_open(kCallOpen))) break;
    if (const std::string_view tag = reasoning_ ? kReasoningClose : kReasoningOpen; may_open(tag)) {
      if (rest.size() < tag.size()) break;
      reasoning_ = !reasoning_;
    }
    if (kSpaces.find(rest.front()) == std::string_view::npos) sure_ = read_ + 1;
  }
  return sure_;
}

void Detokeniser::add(int32_t token) {
  const TokenBytes own = tokenizer_->token_bytes(token);
  if (own.bytes.empty()) return;
  waiting_.push_back(token);
  bytes_ += own.bytes;
  in_fallback_ = own.is_fallback;
}

// A character's first byte has as many leading ones as the character has bytes.
bool Detokeniser::ends_whole() const {
  constexpr int64_t kLongestUnfinished = 3;
  for (int64_t count = 1; count <= std::min(kLongestUnfinished, std::ssize(bytes_)); ++count) {
    const char byte = bytes_[bytes_.size() - count];
    if (starts_character(byte)) return std::countl_one(static_cast<uint8_t>(byte)) <= count;
  }
  return true;
}

std::string Detokeniser::take() {
  if (waiting_.empty()) return {};
  const auto decode = [&](const std::vector<int32_t>& ids) {
    return unicode::repaired(tokenizer_->decode(ids, /*skip_special=*/false));
  };
  const std::string start = decode(before_);
  before_.insert(before_.end(), waiting_.begin(), waiting_.end());
  const std::string both = decode(before_);
  before_ = std::exchange(waiting_, {});
  bytes_.clear();
  // A broken byte may spoil the text of earlier bytes.
  return both.starts_with(start) ? both.substr(start.size()) : decode(before_);
}

Answers::Answers(Service& service, const ServedModel& model, const Prompter& prompter,
                 std::vector<Generator::Request> requests, TextRules rules)
    : model_(model),
      prompter_(prompter),
      rules_(std::move(rules)),
      answers_(requests.size()),
      detokenisers_(detokenisers_for(requests)),
      readers_(prompter.speaks_harmony() && !rules_.continues_prompt ? requests.size() : 0,
               harmony::Reader(prompter.tokenizer())),
      ticket_(service, model, std::move(requests)) {}

bool Answers::shows(int32_t token) const {
  return !prompter_.tokenizer().is_special(token) || prompter_.shows(token) || rules_.also_shown.contains(token);
}

std::vector<Detokeniser> Answers::detokenisers_for(const std::vector<Generator::Request>& requests) const {
  std::vector<Detokeniser> detokenisers;
  for (const Generator::Request& request : requests) {
    TokenIds before;
    if (rules_.continues_prompt)
      std::ranges::copy_if(request.prompt, std::back_inserter(before), [&](int32_t token) { return shows(token); });
    detokenisers.emplace_back(prompter_.tokenizer(), std::move(before));
  }
  return detokenisers;
}

void Answers::advance() {
  for (Service::Event& event : ticket_.take_events()) {
    if (!answers_[event.id].ended()) add(std::move(event));
  }
}

void Answers::add(Service::Event event) {
  using enum Generator::Status;
  if (event.status == NotFinite)
    throw Refusal(500, "the model's output is not finite. Serve the model in bfloat16 or float32.");
  Answer& answer = answers_[event.id];
  if (event.status != Running) answer.finish_reason = event.status == Stopped ? "stop" : "length";
  answer.scores = std::move(event.scores);
  if (model_.kind() == ServedModel::Kind::Classifier) {
    answer.text =
        std::next(model_.classes().begin(), std::ranges::max_element(answer.scores) - answer.scores.begin())->first;
    answer.settled = answer.text.size();
    answer.scores = class_probabilities(std::move(answer.scores));
  }
  if (model_.kind() != ServedModel::Kind::Generator) return;

  ++answer.generated;
  Detokeniser& detokeniser = detokenisers_[event.id];
  const auto show = [&](const TokenIds& tokens) {
    for (const int32_t token : tokens) {
      if (shows(token)) detokeniser.add(token);
    }
  };
  if (event.status != Stopped) {
    const int32_t token = event.choice.chosen.token;
    show(readers_.empty() ? TokenIds{token} : readers_[event.id].add(token));
    answer.tokens.push_back(std::move(event.choice));
  }
  if (answer.ended() && !readers_.empty()) show(readers_[event.id].finish());
  const auto may_end = [&](const std::string& stop) { return detokeniser.may_end_with(stop); };
  if (answer.ended() || detokeniser.is_settled() || std::ranges::any_of(rules_.stop_strings, may_end))
    add_text(answer, detokeniser.take());
  if (answer.ended() && event.status == Running) ticket_.cancel(event.id);
}

// Text that may start a stop string is never settled, so only the unsettled text is searched.
void Answers::add_text(Answer& answer, std::string_view text) const {
  answer.text += text;
  const std::string_view open = std::string_view(answer.text).substr(answer.settled);
  size_t stop = std::string::npos;
  size_t held = 0;
  for (const std::string& marker : rules_.stop_strings) {
    stop = std::min(stop, open.find(marker));
    held = std::max(held, overlap_with(open, marker));
  }
  if (stop != std::string::npos) {
    answer.text.resize(answer.settled + stop);
    answer.finish_reason = "stop";
  }
  answer.settled = answer.text.size() - (answer.ended() ? 0 : held);
}

size_t overlap_with(std::string_view text, std::string_view marker) {
  size_t length = std::min(text.size(), marker.size());
  while (!text.ends_with(marker.substr(0, length))) --length;
  return length;
}

HttpResponse respond_at_the_end(const std::shared_ptr<Answers>& answers, std::function<OrderedJson()> format) {
  return {.content_type = "application/json", .stream = [answers, format = std::move(format)] {
            answers->advance();
            return answers->ended() ? BodyPiece{dump_json(format()), BodyPiece::Then::End} : BodyPiece();
          }};
}

}  // namespace finetune
