#include "text/chat/format.h"

#include <algorithm>
#include <unordered_map>

#include "base/strings.h"

namespace finetune::chat {
namespace {

using jinja::Rendering;
using jinja::Value;

bool has(const Value& message, std::string_view key, const Value& wanted) {
  const Value* found = message.dict().find(key);
  return found != nullptr && equal(*found, wanted);
}

bool is_answer(const Value& message) { return has(message, "role", "assistant"); }
bool is_learned(const Value& message) { return !has(message, "weight", int64_t{0}); }
bool overlap(Span a, Span b) { return a.begin < b.end && b.begin < a.end; }
std::string_view cut(std::string_view text, Span span) { return text.substr(span.begin, span.end - span.begin); }

Dialogue first_messages(const Dialogue& dialogue, int64_t count) {
  return {{dialogue.messages.begin(), dialogue.messages.begin() + count}, dialogue.tools};
}

// How much of a header the turn starts with. It may lack the header's end, as a tool call can, or its start, as a first
// turn does where the header closes the turn before.
size_t shared_header(std::string_view turn, std::string_view header) {
  const size_t start = utf8_prefix(turn, std::ranges::mismatch(turn, header).in1 - turn.begin()).size();
  while (header.size() > start && !turn.starts_with(header)) header.remove_prefix(1);
  return std::max(start, header.size());
}

}  // namespace

Format::Format(Source source, jinja::Dict variables)
    : source_(std::move(source)), template_(source_.text, source_.name), variables_(std::move(variables)) {
  try {
    study_sample();
  } catch (const InputError&) {
    endings_.clear();  // the template wants more than plain turns, which real conversations may have
  }
}

Rendering Format::render(const Dialogue& dialogue, bool generation_prompt) const {
  jinja::Dict variables = variables_;
  variables.set("messages", jinja::Sequence{dialogue.messages});
  variables.set("tools", dialogue.tools);
  variables.set("documents", jinja::None{});
  variables.set("add_generation_prompt", generation_prompt);
  return template_.render(variables);
}

std::optional<std::string> Format::try_render(const Dialogue& dialogue, bool generation_prompt) const {
  try {
    return render(dialogue, generation_prompt).text;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// A conversation with known content shows what the template puts before and after an answer.
void Format::study_sample() {
  constexpr std::array<std::string_view, 4> kContents = {"Qzx1", "Azx1", "Qzx2", "Azx2"};
  Dialogue sample;
  for (const std::string_view content : kContents) {
    sample.messages.emplace_back(
        jinja::Dict{{{"role", content[0] == 'Q' ? "user" : "assistant"}, {"content", content}}});
  }
  const Rendering rendering = render(sample);
  const std::string_view text = rendering.text;
  const size_t answer = text.find(kContents[1]);
  const size_t question = text.find(kContents[2], answer);
  const size_t last_answer = text.find(kContents[3], question);
  if (last_answer == std::string_view::npos) return;
  endings_.emplace_back(cut(text, {answer + kContents[1].size(), question}));
  endings_.emplace_back(text.substr(last_answer + kContents[3].size()));

  if (!rendering.generated.empty()) {
    sample_header_ = prompted_header(sample, text.substr(0, rendering.generated[0].begin));
  } else if (const size_t begin = turns(sample, rendering)[0].bytes.begin; begin <= answer) {
    const std::string_view header = cut(text, {begin, answer});
    if (!trim(header).empty()) sample_header_ = header;
  }
}

// A turn is what the template's loop wrote while it was at that message. Comparing with the text of fewer messages
// would fail where those render differently: Qwen3 gives only the last turn a reasoning block, and Phi-3 ends with EOS.
std::vector<Format::Turn> Format::turns(const Dialogue& dialogue, const Rendering& rendering) const {
  std::unordered_map<const jinja::Dict*, Span> written;
  for (const auto& [item, bytes] : rendering.passes) {
    if (!trim(cut(rendering.text, bytes)).empty()) written[item] = bytes;
  }
  std::vector<Turn> found;
  for (const Value& message : dialogue.messages) {
    const auto bytes = written.find(&message.dict());
    if (is_answer(message) && bytes != written.end()) found.push_back({bytes->second, is_learned(message)});
  }
  return found.empty() ? turns_by_prefix(dialogue, rendering.text) : found;
}

// For templates that do not write as they loop over the messages.
std::vector<Format::Turn> Format::turns_by_prefix(const Dialogue& dialogue, std::string_view text) const {
  std::vector<Turn> found;
  for (int64_t i = 0; i < std::ssize(dialogue.messages); ++i) {
    if (!is_answer(dialogue.messages[i])) continue;
    const std::string prompt = render(first_messages(dialogue, i), true).text;
    const std::string answered = render(first_messages(dialogue, i + 1)).text;
    if (!answered.starts_with(prompt) || !text.starts_with(answered)) {
      throw InputError(
          "{}: cannot tell where turn {} is in the text. Name a chat template in the config that puts the "
          "assistant's turns between {{% generation %}} and {{% endgeneration %}}.",
          source_.name, i + 1);
    }
    found.push_back({{prompt.size(), answered.size()}, is_learned(dialogue.messages[i])});
  }
  return found;
}

// What the generation prompt gives of the first answer, which the model thus never has to write.
std::string Format::prompted_header(const Dialogue& dialogue, std::string_view before_turn) const {
  if (source_.text.find("add_generation_prompt") == std::string::npos) return "";
  const int64_t first = std::ranges::find_if(dialogue.messages, is_answer) - dialogue.messages.begin();
  const auto prompt = try_render(first_messages(dialogue, first), true);
  return prompt && prompt->starts_with(before_turn) ? prompt->substr(before_turn.size()) : "";
}

std::vector<Span> Format::answers(const Dialogue& dialogue, const Rendering& rendering) const {
  std::vector<Span> spans = rendering.generated;
  const bool marked = !spans.empty();
  const bool all_learned = std::ranges::all_of(dialogue.messages, is_learned);
  const std::vector<Turn> found = marked && all_learned ? std::vector<Turn>() : turns(dialogue, rendering);
  if (!marked) std::ranges::transform(found, std::back_inserter(spans), &Turn::bytes);
  if (spans.empty()) return spans;

  const std::string header = prompted_header(dialogue, cut(rendering.text, {0, spans[0].begin}));
  for (const Turn& turn : found) {
    if (!turn.learned) std::erase_if(spans, [&](Span span) { return overlap(span, turn.bytes); });
  }
  for (Span& span : spans) {
    const std::string_view turn = cut(rendering.text, span);
    span.begin += !header.empty() && turn.starts_with(header) ? header.size() : shared_header(turn, sample_header_);
  }
  return spans;
}

}  // namespace finetune::chat
