#include "text/jinja/evaluator.h"

#include "text/jinja/print.h"
#include "text/jinja/scope.h"

namespace finetune::jinja {
namespace {

using StatementKind = Statement::Kind;

enum class Flow { Next, Break, Continue };

Value loop_state(const Values& items, int64_t index) {
  const int64_t size = std::ssize(items);
  return Dict{{{"index0", index},
               {"index", index + 1},
               {"first", index == 0},
               {"last", index == size - 1},
               {"length", size},
               {"revindex0", size - index - 1},
               {"revindex", size - index},
               {"previtem", index > 0 ? items[index - 1] : Value()},
               {"nextitem", index + 1 < size ? items[index + 1] : Value()}}};
}

Values loop_items(const Statement& loop, Scope& scope) {
  Values items = scope.evaluate(loop.expressions[0]).items();
  if (loop.expressions.size() == 1) return items;
  std::erase_if(items, [&](const Value& item) {
    Scope inner(&scope);
    inner.unpack(loop.names, item);
    return !inner.evaluate(loop.expressions[1]).truthy();
  });
  return items;
}

void set_attribute(const Statement& statement, const Scope& scope) {
  const Value target = scope.get(statement.names[0]);
  const auto* space = target.as<Namespace>();
  if (space == nullptr) throw InputError("it sets an attribute of {}, which is no namespace", target.describe());
  const Value value = scope.evaluate(statement.expressions[0]);
  value.container_depth();
  space->attributes.set(statement.names[1], value);
}

// Runs statements into one rendering. A macro or a `set` block has an evaluator of its own.
class Evaluator {
 public:
  explicit Evaluator(int& line) : line_(line) {}

  Rendering render(const Block& block, Scope& scope) && {
    run(block, scope);
    return std::move(out_);
  }

 private:
  Flow run(const Block& block, Scope& scope) {
    const Nested nested(scope.depth());
    for (const Statement& statement : block) {
      Budget::spend(1);
      line_ = statement.line;
      if (const Flow flow = run(statement, scope); flow != Flow::Next) return flow;
    }
    return Flow::Next;
  }

  Flow run(const Statement& statement, Scope& scope) {
    switch (statement.kind) {
      case StatementKind::Print:
        append(out_.text, to_text(scope.evaluate(statement.expressions[0])));
        break;
      case StatementKind::If:
        return run_branch(statement, scope);
      case StatementKind::For:
        return run_loop(statement, scope);
      case StatementKind::Set:
        scope.unpack(statement.names, scope.evaluate(statement.expressions[0]));
        break;
      case StatementKind::SetAttribute:
        set_attribute(statement, scope);
        break;
      case StatementKind::Capture: {
        Scope inner(&scope);
        scope.set(statement.names[0], Evaluator(line_).render(statement.blocks[0], inner).text);
        break;
      }
      case StatementKind::Macro:
        scope.set(statement.names[0], define(statement, scope));
        break;
      case StatementKind::Generation: {
        Scope inner(&scope);
        const size_t begin = out_.text.size();
        run(statement.blocks[0], inner);
        out_.generated.push_back({begin, out_.text.size()});
        break;
      }
      case StatementKind::Break:
        return Flow::Break;
      case StatementKind::Continue:
        return Flow::Continue;
    }
    return Flow::Next;
  }

  Flow run_branch(const Statement& statement, Scope& scope) {
    size_t branch = 0;
    while (branch < statement.expressions.size() && !scope.evaluate(statement.expressions[branch]).truthy()) ++branch;
    return run(statement.blocks[branch], scope);
  }

  Flow run_loop(const Statement& loop, Scope& scope) {
    const Values items = loop_items(loop, scope);
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      Scope inner(&scope);
      inner.set("loop", loop_state(items, i));
      inner.unpack(loop.names, items[i]);
      if (run_pass(loop.blocks[0], inner, items[i].as<Dict>()) == Flow::Break) break;
    }
    if (!items.empty()) return Flow::Next;
    Scope inner(&scope);
    return run(loop.blocks[1], inner);
  }

  Flow run_pass(const Block& body, Scope& scope, const Dict* item) {
    if (item == nullptr || in_pass_) return run(body, scope);
    const size_t begin = out_.text.size();
    in_pass_ = true;
    const Flow flow = run(body, scope);
    in_pass_ = false;
    out_.passes.push_back({item, {begin, out_.text.size()}});
    return flow;
  }

  Function define(const Statement& macro, Scope& scope) const {
    return {[&macro, &scope, &line = line_](const Arguments& arguments) {
      const std::vector<std::string_view> parameters(macro.names.begin() + 1, macro.names.end());
      const Values values = arguments.match(parameters);
      Scope inner(&scope);
      for (size_t i = 0; i < parameters.size(); ++i) {
        const bool given = i < arguments.positional.size() || arguments.named.find(parameters[i]) != nullptr;
        inner.set(parameters[i], given ? values[i] : inner.evaluate(macro.expressions[i]));
      }
      return Evaluator(line).render(macro.blocks[0], inner).text;
    }};
  }

  int& line_;
  Rendering out_;
  bool in_pass_ = false;
};

}  // namespace

Rendering evaluate(const Block& body, const Dict& variables, int& line) {
  Scope scope(nullptr);
  for (const auto& [name, value] : variables.entries) scope.set(name.string(), value);
  return Evaluator(line).render(body, scope);
}

}  // namespace finetune::jinja
