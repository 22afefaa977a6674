#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/budget.h"

namespace finetune::jinja {
namespace {

using ExpressionKind = Expression::Kind;

// Long chains of operators make deep trees without deep parsing, so the height is bounded too.
void add_operand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  check_depth(parent.height);
  parent.operands.push_back(std::move(operand));
}

template <typename... Operands>
Expression node(ExpressionKind kind, std::string name, Operands... operands) {
  Expression result{.kind = kind, .name = std::move(name)};
  (add_operand(result, std::move(operands)), ...);
  return result;
}

Expression literal(Value value) { return {.literal = std::move(value)}; }

template <typename Number>
Expression number(const std::string& text) {
  Number value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc()) return literal(value);
  throw InputError("the number {} is out of range", text);
}

Expression variable_or_constant(const std::string& name) {
  if (name == "true" || name == "True") return literal(true);
  if (name == "false" || name == "False") return literal(false);
  if (name == "none" || name == "None") return literal(None{});
  return node(ExpressionKind::Variable, name);
}

}  // namespace

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  line_ = token.line;
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::Name || token.kind == Token::Kind::Symbol) && token.text == word;
}

bool ExpressionParser::at_any(std::initializer_list<std::string_view> words) const {
  return std::ranges::any_of(words, [&](std::string_view word) { return at(word); });
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::unexpected(std::string_view wanted) {
  throw InputError("`{}` stands where {} should", next().text, wanted);
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(fmt::format("`{}`", word));
}

std::string ExpressionParser::name() {
  if (peek().kind != Token::Kind::Name) unexpected("a name");
  return next().text;
}

Expression ExpressionParser::tuple() {
  Expression first = expression();
  if (!at(",")) return first;
  Expression result = node(ExpressionKind::Tuple, "", std::move(first));
  while (accept(",") && !at_any({")", "%}", "}}"})) add_operand(result, expression());
  return result;
}

Expression ExpressionParser::expression() {
  const Nested nested(depth_);
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : literal({});
    result = node(ExpressionKind::Conditional, "", std::move(condition), std::move(result), std::move(otherwise));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (accept("or")) result = node(ExpressionKind::Or, "", std::move(result), conjunction());
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (accept("and")) result = node(ExpressionKind::And, "", std::move(result), negation());
  return result;
}

Expression ExpressionParser::negation() {
  const Nested nested(depth_);
  return accept("not") ? node(ExpressionKind::Not, "", negation()) : comparison();
}

Expression ExpressionParser::comparison() {
  const auto at_operator = [&] {
    return at_any({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at("not") && at("in", 1));
  };
  Expression left = arithmetic(0);
  if (!at_operator()) return left;
  const std::string symbol = accept("not") ? "not " + next().text : next().text;
  Expression result = node(ExpressionKind::Binary, symbol, std::move(left), arithmetic(0));
  if (at_operator()) throw InputError("a chain of comparisons is not supported");
  return result;
}

Expression ExpressionParser::arithmetic(size_t level) {
  static const std::vector<std::vector<std::string_view>> levels = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
  if (level == levels.size()) return filtered(signed_operand());
  Expression result = arithmetic(level + 1);
  while (std::ranges::any_of(levels[level], [&](std::string_view symbol) { return at(symbol); })) {
    const std::string symbol = next().text;
    result = node(ExpressionKind::Binary, symbol, std::move(result), arithmetic(level + 1));
  }
  return result;
}

Expression ExpressionParser::signed_operand() {
  const Nested nested(depth_);
  if (!at_any({"-", "+"})) return postfix(primary());
  const std::string sign = next().text;
  return node(ExpressionKind::Binary, sign, literal(int64_t{0}), signed_operand());
}

Expression ExpressionParser::filtered(Expression subject) {
  while (at_any({"|", "is"})) {
    subject =
        next().text == "|" ? call(node(ExpressionKind::Filter, name(), std::move(subject))) : test(std::move(subject));
  }
  return subject;
}

// "is odd", "is equalto(1)" or "is equalto 1".
Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  Expression result = node(ExpressionKind::Test, name(), std::move(subject));
  if (at("(")) {
    result = call(std::move(result));
  } else if ((peek().kind != Token::Kind::Symbol || at_any({"[", "{"})) && !at_any({"else", "or", "and", "if"})) {
    add_operand(result, postfix(primary()));
  }
  return negated ? node(ExpressionKind::Not, "", std::move(result)) : std::move(result);
}

Expression ExpressionParser::postfix(Expression object) {
  while (at_any({".", "[", "("})) {
    if (at("(")) {
      object = call(node(ExpressionKind::Call, "", std::move(object)));
    } else if (next().text == "[") {
      object = subscript(std::move(object));
    } else if (peek().kind == Token::Kind::Integer) {
      object = node(ExpressionKind::Subscript, "", std::move(object), primary());
    } else {
      const std::string attribute = name();
      const ExpressionKind kind = at("(") ? ExpressionKind::Method : ExpressionKind::Attribute;
      object = call(node(kind, attribute, std::move(object)));
    }
  }
  return object;
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [&] { return at_any({":", "]"}) ? literal(None{}) : expression(); };
  Expression result = node(ExpressionKind::Subscript, "", std::move(object), at(":") ? bound() : expression());
  if (accept(":")) {
    result.kind = ExpressionKind::Slice;
    add_operand(result, bound());
    add_operand(result, accept(":") ? bound() : literal(None{}));
  }
  expect("]");
  return result;
}

// Adds the arguments, if any follow.
Expression ExpressionParser::call(Expression callee) {
  if (!accept("(")) return callee;
  while (!at(")")) {
    if (at("=", 1) || !callee.keywords.empty()) {
      callee.keywords.push_back(name());
      expect("=");
    }
    add_operand(callee, expression());
    if (!accept(",")) break;
  }
  expect(")");
  return callee;
}

Expression ExpressionParser::primary() {
  if (peek().kind == Token::Kind::Name) return variable_or_constant(next().text);
  if (peek().kind == Token::Kind::Integer) return number<int64_t>(next().text);
  if (peek().kind == Token::Kind::Float) return number<double>(next().text);
  if (peek().kind == Token::Kind::String) {
    std::string text;
    while (peek().kind == Token::Kind::String) text += next().text;
    return literal(std::move(text));
  }
  if (accept("[")) return collection(ExpressionKind::List, "]");
  if (accept("{")) return collection(ExpressionKind::Dict, "}");
  if (!accept("(")) unexpected("a value");
  Expression inside = at(")") ? node(ExpressionKind::Tuple, "") : tuple();
  expect(")");
  return inside;
}

Expression ExpressionParser::collection(ExpressionKind kind, std::string_view closing) {
  Expression result = node(kind, "");
  while (!at(closing)) {
    add_operand(result, expression());
    if (kind == ExpressionKind::Dict) {
      expect(":");
      add_operand(result, expression());
    }
    if (!accept(",")) break;
  }
  expect(closing);
  return result;
}

}  // namespace finetune::jinja
