#include "text/jinja/template.h"

#include <unordered_map>

#include "base/unicode.h"
#include "text/jinja/builtins.h"

namespace finetune::jinja {
namespace {

using ExpressionKind = Expression::Kind;
using StatementKind = Statement::Kind;

Dict pair_up(const Values& keys_and_values) {
  Dict dict;
  for (size_t i = 0; i < keys_and_values.size(); i += 2) dict.set(keys_and_values[i], keys_and_values[i + 1]);
  return dict;
}

// The variables of the template, of one iteration of a loop or of one call of a macro. Names must outlive the scope.
class Scope {
 public:
  explicit Scope(Scope* parent) : parent_(parent), depth_(parent == nullptr ? own_depth_ : parent->depth_) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  // The rendering's depth of recursion, through statements, expressions and macros alike.
  int& depth() const { return depth_; }

  Value get(std::string_view name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
      Budget::spend_bytes(name.size());
      if (const auto found = scope->variables_.find(name); found != scope->variables_.end()) return found->second;
    }
    return Undefined{std::string(name)};
  }

  void set(std::string_view name, Value value) {
    Budget::spend_bytes(name.size());
    variables_.insert_or_assign(name, std::move(value));
  }

  // With several names, each gets one of the value's items.
  void unpack(const std::vector<std::string>& names, const Value& value) {
    const Values items = names.size() == 1 ? Values{value} : value.items();
    if (items.size() != names.size())
      throw InputError("the template unpacks {} values into {} names", items.size(), names.size());
    for (size_t i = 0; i < names.size(); ++i) set(names[i], items[i]);
  }

  Value evaluate(const Expression& expression) const {
    const Nested nested(depth_);
    Budget::spend(1);
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index]); };
    switch (expression.kind) {
      case ExpressionKind::Literal:
        return expression.literal;
      case ExpressionKind::Variable:
        return get(expression.name);
      case ExpressionKind::List:
        return Sequence{evaluate_all(expression.operands)};
      case ExpressionKind::Tuple:
        return Sequence{evaluate_all(expression.operands), Sequence::Kind::Tuple};
      case ExpressionKind::Dict:
        return pair_up(evaluate_all(expression.operands));
      case ExpressionKind::Attribute:
        return attribute(operand(0), expression.name);
      case ExpressionKind::Subscript:
        return subscript(operand(0), operand(1));
      case ExpressionKind::Slice:
        return slice(operand(0), operand(1), operand(2), operand(3));
      case ExpressionKind::Not:
        return !operand(0).truthy();
      case ExpressionKind::And:
      case ExpressionKind::Or: {
        const Value left = operand(0);
        return left.truthy() == (expression.kind == ExpressionKind::Or) ? left : operand(1);
      }
      case ExpressionKind::Binary:
        return apply_operator(expression.name, operand(0), operand(1));
      case ExpressionKind::Conditional:
        return operand(operand(0).truthy() ? 1 : 2);
      default:
        return evaluate_call(expression);
    }
  }

 private:
  Values evaluate_all(std::span<const Expression> expressions) const {
    Values values;
    for (const Expression& expression : expressions) values.push_back(evaluate(expression));
    return values;
  }

  Value evaluate_call(const Expression& call) const {
    const Value subject = evaluate(call.operands[0]);
    const auto given = std::span(call.operands).subspan(1);
    const size_t unnamed = given.size() - call.keywords.size();
    Arguments arguments{evaluate_all(given.first(unnamed))};
    for (size_t i = 0; i < call.keywords.size(); ++i)
      arguments.named.set(call.keywords[i], evaluate(given[unnamed + i]));

    if (call.kind == ExpressionKind::Method) return call_method(call.name, subject, arguments);
    if (call.kind == ExpressionKind::Filter) return apply_filter(call.name, subject, arguments);
    if (call.kind == ExpressionKind::Test) return apply_test(call.name, subject, arguments);
    if (const auto* function = subject.as<Function>()) return function->call(arguments);
    throw InputError("the template calls {}", subject.describe());
  }

  const Scope* parent_;
  std::unordered_map<std::string_view, Value> variables_;
  int own_depth_ = 0;
  int& depth_;
};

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
  if (space == nullptr)
    throw InputError("the template sets an attribute of {}, which is no namespace", target.describe());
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
      if (run_iteration(loop.blocks[0], inner, items[i].as<Dict>()) == Flow::Break) break;
    }
    if (!items.empty()) return Flow::Next;
    Scope inner(&scope);
    return run(loop.blocks[1], inner);
  }

  Flow run_iteration(const Block& body, Scope& scope, const Dict* item) {
    if (item == nullptr || in_iteration_) return run(body, scope);
    const size_t begin = out_.text.size();
    in_iteration_ = true;
    const Flow flow = run(body, scope);
    in_iteration_ = false;
    out_.iterations.push_back({item, {begin, out_.text.size()}});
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
  bool in_iteration_ = false;
};

template <typename Work>
auto with_error_location(const std::string& name, std::string_view fix, const Work& work) {
  int line = 1;
  try {
    return work(line);
  } catch (const InputError& error) {
    throw InputError("{}, line {}: {}. {}", name, line, utf8_prefix(error.what(), 500), fix);
  }
}

}  // namespace

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  body_ = with_error_location(name_, "Repair the chat template, or name another in the config.", [&](int& line) {
    if (source.size() > kMaxSourceBytes) throw InputError("the template is larger than {} MiB", kMaxSourceBytes >> 20);
    if (unicode::valid_bytes(source) < source.size()) throw InputError("the template is not UTF-8");
    return parse(source, line);
  });
}

Rendering Template::render(const Dict& variables, size_t max_steps) const {
  const Budget budget(max_steps);
  constexpr std::string_view kFix = "Change the conversation, or name another chat template in the config.";
  return with_error_location(name_, kFix, [&](int& line) {
    Scope scope(nullptr);
    for (const auto& [name, value] : variables.entries) scope.set(name.string(), value);
    return Evaluator(line).render(body_, scope);
  });
}

}  // namespace finetune::jinja
