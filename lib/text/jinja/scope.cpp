#include "text/jinja/scope.h"

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/methods.h"
#include "text/jinja/operators.h"

namespace finetune::jinja {
namespace {

using ExpressionKind = Expression::Kind;

Dict pair_up(const Values& keys_and_values) {
  Dict dict;
  for (size_t i = 0; i < keys_and_values.size(); i += 2) dict.set(keys_and_values[i], keys_and_values[i + 1]);
  return dict;
}

}  // namespace

Value Scope::get(std::string_view name) const {
  for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
    Budget::spend_bytes(name.size());
    if (const auto found = scope->variables_.find(name); found != scope->variables_.end()) return found->second;
  }
  return Undefined{std::string(name)};
}

void Scope::set(std::string_view name, Value value) {
  Budget::spend_bytes(name.size());
  variables_.insert_or_assign(name, std::move(value));
}

void Scope::unpack(const std::vector<std::string>& names, const Value& value) {
  const Values items = names.size() == 1 ? Values{value} : value.items();
  if (items.size() != names.size()) throw InputError("it unpacks {} values into {} names", items.size(), names.size());
  for (size_t i = 0; i < names.size(); ++i) set(names[i], items[i]);
}

Values Scope::evaluate_all(std::span<const Expression> expressions) const {
  Values values;
  for (const Expression& expression : expressions) values.push_back(evaluate(expression));
  return values;
}

Value Scope::evaluate_call(const Expression& call) const {
  const Value subject = evaluate(call.operands[0]);
  const auto given = std::span(call.operands).subspan(1);
  const size_t unnamed = given.size() - call.keywords.size();
  Arguments arguments{evaluate_all(given.first(unnamed))};
  for (size_t i = 0; i < call.keywords.size(); ++i) arguments.named.set(call.keywords[i], evaluate(given[unnamed + i]));

  if (call.kind == ExpressionKind::Method) return call_method(call.name, subject, arguments);
  if (call.kind == ExpressionKind::Filter) return apply_filter(call.name, subject, arguments);
  if (call.kind == ExpressionKind::Test) return apply_test(call.name, subject, arguments);
  if (const auto* function = subject.as<Function>()) return function->call(arguments);
  throw InputError("it calls {}", subject.describe());
}

Value Scope::evaluate(const Expression& expression) const {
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

}  // namespace finetune::jinja
