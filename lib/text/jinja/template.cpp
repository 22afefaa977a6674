#include "text/jinja/template.h"

#include "base/strings.h"
#include "base/unicode.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"

namespace finetune::jinja {
namespace {

template <typename Work>
auto placing_errors(const std::string& name, std::string_view fix, const Work& work) {
  int line = 1;
  try {
    return work(line);
  } catch (const InputError& error) {
    throw InputError("{}, line {}: {}. {}", name, line, utf8_prefix(error.what(), 500), fix);
  }
}

}  // namespace

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  body_ = placing_errors(name_, "Repair the chat template, or name another in the config.", [&](int& line) {
    if (source.size() > kMaxSourceBytes) throw InputError("it is larger than {} MiB", kMaxSourceBytes >> 20);
    if (unicode::valid_bytes(source) < source.size()) throw InputError("it is not UTF-8");
    return parse(source, line);
  });
}

Rendering Template::render(const Dict& variables, size_t max_steps) const {
  const Budget budget(max_steps);
  return placing_errors(name_, "Change the conversation, or name another chat template in the config.",
                        [&](int& line) { return evaluate(body_, variables, line); });
}

}  // namespace finetune::jinja
