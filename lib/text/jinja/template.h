#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/budget.h"
#include "text/jinja/syntax.h"
#include "text/tokenizer.h"

namespace finetune::jinja {

// The text, and where its parts came from.
struct Rendering {
  struct Pass {
    const Dict* item;  // only to be compared: it may be gone
    Span bytes;
  };

  std::string text;
  std::vector<Span> generated;  // by {% generation %} blocks
  std::vector<Pass> passes;     // of the outermost loops over dicts
};

// The subset of Jinja that chat templates use. Failures are InputErrors that give `name` and the line.
class Template {
 public:
  Template(std::string_view source, std::string name);

  // Safe to call from many threads at once.
  Rendering render(const Dict& variables, size_t max_steps = kMaxSteps) const;

 private:
  std::string name_;
  Block body_;
};

}  // namespace finetune::jinja
