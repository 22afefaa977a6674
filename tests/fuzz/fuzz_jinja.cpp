// Any text as a chat template: parsing, rendering and finding the assistant's turns.

#include "base/error.h"
#include "base/unicode.h"
#include "text/chat/format.h"
#include "text/jinja/builtins.h"

using namespace finetune;

namespace {

constexpr size_t kSteps = 5'000;

const jinja::Value& messages() {
  static const jinja::Value value = jinja::from_json(OrderedJson::parse(R"([
    {"role": "system", "content": " é\n"}, {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": [1, 0.5, null]}}}]},
    {"role": "tool", "content": "ok"}, {"role": "assistant", "content": "<think>Hm.</think>So.", "weight": 0}])"));
  return value;
}

bool is_utf8(std::string_view text) { return unicode::valid_bytes(text) == text.size(); }

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  jinja::Dict variables = jinja::global_functions(0);
  variables.set("messages", messages());
  variables.set("bos_token", "<s>");
  variables.set("eos_token", "</s>");
  try {
    // A small budget first, so that endless templates do not slow the search.
    jinja::Template({data, size}, "template").render(variables, kSteps);

    const chat::Format format({{data, size}, "template"}, variables);
    const chat::Dialogue dialogue{messages().items()};
    const jinja::Rendering rendering = format.render(dialogue);
    ensure(is_utf8(rendering.text), "the text is UTF-8");
    for (const auto& [begin, end] : format.answers(dialogue, rendering, {}).learned) {
      ensure(begin <= end && end <= rendering.text.size(), "an answer is within the text");
      ensure(is_utf8(rendering.text.substr(begin, end - begin)), "an answer is whole characters");
    }
  } catch (const InputError& error) {
    ensure(std::string_view(error.what()).starts_with("template"), "an error names the template");
  }
  return 0;
}
