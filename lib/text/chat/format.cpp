#include "text/chat/format.h"

#include <algorithm>
#include <cctype>
#include <unordered_map>

#include "text/gemma_chat.h"
#include "text/harmony.h"
#include "text/jinja/builtins.h"

namespace finetune::chat {
namespace {

using jinja::Rendering;
using jinja::Value;

// Each disguise has the same length, so that no offset moves.
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kDisguises = {
    {{"think>", "th\x1Ank>"}, {"<|channel>", "<|cha\x1Anel>"}, {"<channel|>", "<cha\x1Anel|>"}}};

bool has(const Value& message, std::string_view key, const Value& wanted) {
  const Value* found = message.dict().find(key);
  return found != nullptr && equal(*found, wanted);
}

bool is_answer(const Value& message) { return has(message, "role", "assistant"); }
bool is_learned(const Value& message) { return !has(message, "weight", int64_t{0}); }

// The first `head` messages, then those from `first` up to `end`.
Dialogue excerpt(const Dialogue& dialogue, int64_t head, int64_t first = 0, int64_t end = 0) {
  const auto all = dialogue.messages.begin();
  Dialogue part{{all, all + head}, dialogue.tools, dialogue.variables};
  part.messages.insert(part.messages.end(), all + first, all + end);
  return part;
}

// A piece that the template leaves out is not found, and needs no mask.
void find_masked(std::string_view text, Span turn, const std::vector<Piece>& pieces, std::vector<Span>& masked) {
  for (const Piece& piece : pieces) {
    const std::string_view wanted = trim(piece.text);
    const size_t at = jinja::find(turn.of(text), wanted);
    if (wanted.empty() || at == std::string_view::npos) continue;
    turn.begin += at + wanted.size();
    if (!piece.learned) masked.push_back({turn.begin - wanted.size(), turn.begin});
  }
}

// How many bytes of the role header the turn starts with. A tool call may lack the header's end. A first turn lacks the
// header's start if the header also closes the previous turn.
size_t shared_header(std::string_view turn, std::string_view header) {
  const size_t start = utf8_prefix(turn, std::ranges::mismatch(turn, header).in1 - turn.begin()).size();
  while (header.size() > start && !turn.starts_with(header)) header.remove_prefix(1);
  return std::max(start, header.size());
}

}  // namespace

Dialogue Format::to_dialogue(const Conversation& conversation) const {
  const bool has_parts = needs_parts_ || !conversation.pictures.empty();
  OrderedJson parted = has_parts ? conversation.messages : OrderedJson();
  for (OrderedJson& message : parted) {
    if (!message["content"].is_string()) continue;
    const std::string content = message["content"];
    if (needs_parts_ || count_marks(content, kPicturePart) > 0) message["content"] = parts_of_content(content);
  }
  Dialogue dialogue{jinja::from_json(has_parts ? parted : conversation.messages).items(),
                    jinja::from_json(conversation.tools)};
  if (!conversation.variables.empty()) dialogue.variables = jinja::from_json(conversation.variables).dict();
  return dialogue;
}

std::string hide_think_tags(std::string text) {
  for (const auto& [tag, disguise] : kDisguises) replace_all(text, tag, disguise);
  return text;
}

Format::Format(tokenizers::TemplateSource source, jinja::Dict variables)
    : source_(std::move(source)),
      template_(source_.text, source_.name),
      variables_(std::move(variables)),
      is_harmony_(source_.text.find(harmony::kChannel) != std::string::npos &&
                  source_.text.find(harmony::kReturn) != std::string::npos),
      is_gemma_(source_.text.find(gemma_chat::kResultClose) != std::string::npos) {
  std::string spaced = source_.text;
  std::ranges::replace_if(
      spaced, [](uint8_t letter) { return std::isalnum(letter) == 0 && letter != '_'; }, ' ');
  for (std::string& word : split(spaced, ' ')) words_.insert(std::move(word));
  try {
    study_sample();
  } catch (const InputError&) {
    endings_.clear();  // the template rejects the plain sample, but may still accept real conversations
  }
}

Rendering Format::render(const Dialogue& dialogue, bool generation_prompt) const {
  jinja::Dict variables = variables_;
  variables.set("tools", dialogue.tools);
  variables.set("documents", jinja::None{});
  for (const auto& [name, value] : dialogue.variables.entries) {
    if (mentions(name.string())) variables.set(name, value);
  }
  variables.set("messages", jinja::Sequence{dialogue.messages});
  variables.set("add_generation_prompt", generation_prompt);
  Rendering rendering = template_.render(variables);
  for (const auto& [tag, disguise] : kDisguises) replace_all(rendering.text, disguise, tag);
  return rendering;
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
  Conversation plain;
  for (const std::string_view content : kContents)
    plain.messages.push_back({{"role", content[0] == 'Q' ? "user" : "assistant"}, {"content", content}});
  const auto shows_question = [&] {
    return try_render(to_dialogue(plain)).value_or("").find(kContents[0]) != std::string::npos;
  };
  if (!shows_question()) {
    needs_parts_ = true;
    needs_parts_ = shows_question();
  }
  Dialogue sample = to_dialogue(plain);
  const Rendering rendering = render(sample);
  const std::string_view text = rendering.text;
  const size_t answer = text.find(kContents[1]);
  const size_t question = text.find(kContents[2], answer);
  const size_t last_answer = text.find(kContents[3], question);
  if (last_answer == std::string_view::npos) return;
  opening_ = text.substr(0, text.find(kContents[0]));
  endings_.emplace_back(Span{answer + kContents[1].size(), question}.of(text));
  endings_.emplace_back(text.substr(last_answer + kContents[3].size()));

  if (!rendering.generated.empty()) {
    sample_header_ = prompted_header(sample, text.substr(0, rendering.generated[0].begin));
  } else if (const size_t begin = turns(sample, rendering)[0].bytes.begin; begin <= answer) {
    const std::string_view header = Span{begin, answer}.of(text);
    if (!trim(header).empty()) sample_header_ = header;
  }

  sample.messages.back() = jinja::Dict{{{"role", "assistant"}, {"content", "<think>\nHm.\n</think>\n\nSo."}}};
  const std::string reasoned = try_render(sample).value_or("");
  const std::string_view last_turn =
      std::string_view(reasoned).substr(std::min(reasoned.find(kContents[2]), reasoned.size()));
  doubles_reasoning_ = mentions(kReasoningKeys[0]) && last_turn.find("</think>") != last_turn.rfind("</think>");
}

// A turn is the text that the template's loop wrote in the iteration for that message. Comparing with the rendering of
// fewer messages is less reliable: Qwen3 gives only the last turn a reasoning block, and Phi-3 ends any text with EOS.
std::vector<Format::Turn> Format::turns(const Dialogue& dialogue, const Rendering& rendering) const {
  std::unordered_map<const jinja::Dict*, Span> written;
  for (const auto& [item, bytes] : rendering.iterations) {
    if (!trim(bytes.of(rendering.text)).empty()) written[item] = bytes;
  }
  std::vector<Turn> found;
  for (size_t i = 0; i < dialogue.messages.size(); ++i) {
    const auto bytes = written.find(&dialogue.messages[i].dict());
    if (is_answer(dialogue.messages[i]) && bytes != written.end()) found.push_back({bytes->second, i});
  }
  return found.empty() ? turns_by_prefix(dialogue, rendering.text) : found;
}

// For templates that write nothing inside their loop over the messages: a turn is the text that its message adds.
// Rendering every prefix would take quadratic time, so each exchange is rendered directly after the first exchange.
// The whole prefix is rendered only if that shortcut gives another text.
std::vector<Format::Turn> Format::turns_by_prefix(const Dialogue& dialogue, std::string_view text) const {
  constexpr int kMostWholeRenderings = 200;
  std::vector<Turn> found;
  // Renders the first `head` messages, which fill `skipped` bytes, and then messages `first` to `i`. Records turn `i`
  // if the rest of that rendering equals the text at offset `at`.
  const auto locate = [&](int64_t head, size_t skipped, int64_t first, int64_t i, size_t at) {
    const std::string prompt = render(excerpt(dialogue, head, first, i), true).text;
    const std::string answered = render(excerpt(dialogue, head, first, i + 1)).text;
    const bool fits = prompt.size() >= skipped && answered.starts_with(prompt) &&
                      text.substr(at).starts_with(std::string_view(answered).substr(skipped));
    if (fits) found.push_back({{at + prompt.size() - skipped, at + answered.size() - skipped}, static_cast<size_t>(i)});
    return fits;
  };
  const auto after = [](const Turn& turn) { return static_cast<int64_t>(turn.message) + 1; };
  int whole_renderings = 0;
  for (int64_t i = 0; i < std::ssize(dialogue.messages); ++i) {
    if (!is_answer(dialogue.messages[i])) continue;
    if (!found.empty() && locate(after(found[0]), found[0].bytes.end, after(found.back()), i, found.back().bytes.end))
      continue;
    if (++whole_renderings <= kMostWholeRenderings && locate(0, 0, 0, i, 0)) continue;
    throw InputError(
        "{}: cannot tell where turn {} is in the text. Name a chat template in the config that puts the "
        "assistant's turns between {{% generation %}} and {{% endgeneration %}}.",
        source_.name, i + 1);
  }
  return found;
}

// The start of the first answer that the generation prompt supplies, and that the model therefore need not learn.
std::string Format::prompted_header(const Dialogue& dialogue, std::string_view before_turn) const {
  if (source_.text.find("add_generation_prompt") == std::string::npos) return "";
  const int64_t first = std::ranges::find_if(dialogue.messages, is_answer) - dialogue.messages.begin();
  const auto prompt = try_render(excerpt(dialogue, first), true);
  return prompt && prompt->starts_with(before_turn) ? prompt->substr(before_turn.size()) : "";
}

Answers Format::answers(const Dialogue& dialogue, const Rendering& rendering,
                        const std::map<size_t, std::vector<Piece>>& pieces) const {
  std::vector<Span> spans = rendering.generated;
  const bool marked = !spans.empty();
  const bool all_learned = pieces.empty() && std::ranges::all_of(dialogue.messages, is_learned);
  const std::vector<Turn> found = marked && all_learned ? std::vector<Turn>() : turns(dialogue, rendering);
  if (!marked) std::ranges::transform(found, std::back_inserter(spans), &Turn::bytes);
  if (spans.empty()) return {};

  const std::string header = prompted_header(dialogue, Span{0, spans[0].begin}.of(rendering.text));
  Answers answers;
  for (Span span : spans) {
    const auto turn = std::ranges::partition_point(found, [&](const Turn& one) { return one.bytes.end <= span.begin; });
    const bool known = turn != found.end() && turn->bytes.begin < span.end;
    if (known && !is_learned(dialogue.messages[turn->message])) continue;
    // Templates write their default system prompt while at the first message, even an assistant's.
    const bool opens = !marked && known && turn->message == 0;
    if (const size_t at = opens ? span.of(rendering.text).find(sample_header_) : 0; at != std::string_view::npos)
      span.begin += at;
    const std::string_view text = span.of(rendering.text);
    if (!header.empty() && text.starts_with(header)) {
      span.begin += header.size();
    } else if (!is_gemma_ || text.starts_with(sample_header_)) {  // Gemma goes on after a result without a header
      span.begin += shared_header(text, sample_header_);
    }
    answers.learned.push_back(span);
    if (const auto results = is_gemma_ ? gemma_chat::find_results(rendering.text, span) : std::nullopt)
      answers.masked.push_back(*results);
    if (known && pieces.contains(turn->message))
      find_masked(rendering.text, span, pieces.at(turn->message), answers.masked);
  }
  return answers;
}

}  // namespace finetune::chat
