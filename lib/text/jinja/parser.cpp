#include <algorithm>

#include "text/jinja/template.h"

namespace finetune::jinja {
namespace {

using ExpressionKind = Expression::Kind;
using StatementKind = Statement::Kind;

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
  if (const auto value = spelled_number<Number>(text)) return literal(*value);
  throw InputError("the number {} is out of range", text);
}

Expression variable_or_constant(const std::string& name) {
  if (name == "true" || name == "True") return literal(true);
  if (name == "false" || name == "False") return literal(false);
  if (name == "none" || name == "None") return literal(None{});
  return node(ExpressionKind::Variable, name);
}

// Recursive descent, with Jinja's precedence.
class Parser {
 public:
  Parser(std::string_view source, int& line) : tokens_(tokenize(source, line)), line_(line) {}

  // Parses up to the name of one of the closing tags or, if `closings` is empty, to the end.
  Block block(std::initializer_list<std::string_view> closings) {
    const Nested nested(block_depth_);
    Block statements;
    while (true) {
      const Token& token = next();
      if (token.kind == Token::Kind::End) {
        if (closings.size() == 0) return statements;
        throw InputError("the tag `{}` is missing", *closings.begin());
      }
      if (token.kind == Token::Kind::Text) {
        statements.push_back({StatementKind::Print, token.line, {}, {Expression{.literal = token.text}}});
      } else if (token.text == "{{") {
        statements.push_back({StatementKind::Print, token.line, {}, {tuple()}});
        expect("}}");
      } else if (at_any(closings)) {
        return statements;
      } else {
        statements.push_back(tag(token.line));
        expect("%}");
      }
    }
  }

 private:
  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }

  const Token& next() {
    const Token& token = peek();
    line_ = token.line;
    ++position_;
    return token;
  }

  bool at(std::string_view word, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::Name || token.kind == Token::Kind::Symbol) && token.text == word;
  }

  bool at_any(std::initializer_list<std::string_view> words) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return at(word); });
  }

  bool accept(std::string_view word) {
    if (!at(word)) return false;
    next();
    return true;
  }

  [[noreturn]] void unexpected(std::string_view wanted) {
    throw InputError("`{}` stands where {} should", next().text, wanted);
  }

  void expect(std::string_view word) {
    if (!accept(word)) unexpected(fmt::format("`{}`", word));
  }

  std::string name() {
    if (peek().kind != Token::Kind::Name) unexpected("a name");
    return next().text;
  }

  // Items with commas between, and perhaps after, followed by `closing`.
  void list_until(std::string_view closing, const std::function<void()>& read_item) {
    while (!at(closing)) {
      read_item();
      if (!accept(",")) break;
    }
    expect(closing);
  }

  // Each statement's parser stops before the last tag's "%}".
  Statement tag(int line) {
    const std::string word = name();
    if (word == "if") return condition({StatementKind::If, line});
    if (word == "for") return loop({StatementKind::For, line});
    if (word == "set") return assignment({StatementKind::Set, line});
    if (word == "macro") return macro({StatementKind::Macro, line});
    if (word == "generation") return enclose({StatementKind::Generation, line}, "endgeneration");
    if (word == "break" && in_loop_) return {StatementKind::Break, line};
    if (word == "continue" && in_loop_) return {StatementKind::Continue, line};
    throw InputError("the tag `{}` is not supported here", word);
  }

  Block body(std::initializer_list<std::string_view> closings) {
    expect("%}");
    return block(closings);
  }

  // Adds a body that "break" cannot leave.
  Statement enclose(Statement statement, std::string_view closing) {
    const bool in_loop = std::exchange(in_loop_, false);
    statement.blocks.push_back(body({closing}));
    in_loop_ = in_loop;
    expect(closing);
    return statement;
  }

  std::vector<std::string> targets() {
    const bool bracketed = accept("(");
    std::vector<std::string> names = {name()};
    while (accept(",")) names.push_back(name());
    if (bracketed) expect(")");
    return names;
  }

  Statement condition(Statement statement) {
    do {
      statement.expressions.push_back(disjunction());
      statement.blocks.push_back(body({"endif", "elif", "else"}));
    } while (accept("elif"));
    statement.blocks.push_back(accept("else") ? body({"endif"}) : Block());
    expect("endif");
    return statement;
  }

  Statement loop(Statement statement) {
    statement.names = targets();
    expect("in");
    statement.expressions.push_back(disjunction());
    if (accept("if")) statement.expressions.push_back(expression());
    const bool in_loop = std::exchange(in_loop_, true);
    statement.blocks.push_back(body({"endfor", "else"}));
    in_loop_ = in_loop;
    statement.blocks.push_back(accept("else") ? body({"endfor"}) : Block());
    expect("endfor");
    return statement;
  }

  Statement assignment(Statement statement) {
    statement.names = targets();
    if (statement.names.size() == 1 && at("%}")) {
      statement.kind = StatementKind::Capture;
      return enclose(std::move(statement), "endset");
    }
    if (statement.names.size() == 1 && accept(".")) {
      statement.kind = StatementKind::SetAttribute;
      statement.names.push_back(name());
    }
    expect("=");
    statement.expressions.push_back(tuple());
    return statement;
  }

  Statement macro(Statement statement) {
    statement.names.push_back(name());
    expect("(");
    list_until(")", [&] {
      statement.names.push_back(name());
      statement.expressions.push_back(accept("=") ? expression() : Expression());
    });
    return enclose(std::move(statement), "endmacro");
  }

  // "a" or "a, b".
  Expression tuple() {
    Expression first = expression();
    if (!at(",")) return first;
    Expression result = node(ExpressionKind::Tuple, "", std::move(first));
    while (accept(",") && !at_any({")", "%}", "}}"})) add_operand(result, expression());
    return result;
  }

  Expression expression() {
    const Nested nested(depth_);
    Expression result = disjunction();
    while (accept("if")) {
      Expression condition = disjunction();
      Expression otherwise = accept("else") ? expression() : literal({});
      result = node(ExpressionKind::Conditional, "", std::move(condition), std::move(result), std::move(otherwise));
    }
    return result;
  }

  // An expression without "if".
  Expression disjunction() {
    Expression result = conjunction();
    while (accept("or")) result = node(ExpressionKind::Or, "", std::move(result), conjunction());
    return result;
  }

  Expression conjunction() {
    Expression result = negation();
    while (accept("and")) result = node(ExpressionKind::And, "", std::move(result), negation());
    return result;
  }

  Expression negation() {
    const Nested nested(depth_);
    return accept("not") ? node(ExpressionKind::Not, "", negation()) : comparison();
  }

  Expression comparison() {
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

  Expression arithmetic(size_t level) {
    static const std::vector<std::vector<std::string_view>> levels = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
    if (level == levels.size()) return filtered(signed_operand());
    Expression result = arithmetic(level + 1);
    while (std::ranges::any_of(levels[level], [&](std::string_view symbol) { return at(symbol); })) {
      const std::string symbol = next().text;
      result = node(ExpressionKind::Binary, symbol, std::move(result), arithmetic(level + 1));
    }
    return result;
  }

  Expression signed_operand() {
    const Nested nested(depth_);
    if (!at_any({"-", "+"})) return postfix(primary());
    const std::string sign = next().text;
    return node(ExpressionKind::Binary, sign, literal(int64_t{0}), signed_operand());
  }

  Expression filtered(Expression subject) {
    while (at_any({"|", "is"})) {
      subject = next().text == "|" ? call(node(ExpressionKind::Filter, name(), std::move(subject)))
                                   : test(std::move(subject));
    }
    return subject;
  }

  // "is odd", "is equalto(1)" or "is equalto 1".
  Expression test(Expression subject) {
    const bool negated = accept("not");
    Expression result = node(ExpressionKind::Test, name(), std::move(subject));
    if (at("(")) {
      result = call(std::move(result));
    } else if ((peek().kind != Token::Kind::Symbol || at_any({"[", "{"})) && !at_any({"else", "or", "and", "if"})) {
      add_operand(result, postfix(primary()));
    }
    return negated ? node(ExpressionKind::Not, "", std::move(result)) : std::move(result);
  }

  Expression postfix(Expression object) {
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

  Expression subscript(Expression object) {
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
  Expression call(Expression callee) {
    if (!accept("(")) return callee;
    list_until(")", [&] {
      if (at("=", 1) || !callee.keywords.empty()) {
        callee.keywords.push_back(name());
        expect("=");
      }
      add_operand(callee, expression());
    });
    return callee;
  }

  Expression primary() {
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

  Expression collection(ExpressionKind kind, std::string_view closing) {
    Expression result = node(kind, "");
    list_until(closing, [&] {
      add_operand(result, expression());
      if (kind != ExpressionKind::Dict) return;
      expect(":");
      add_operand(result, expression());
    });
    return result;
  }

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int& line_;
  int block_depth_ = 0;
  int depth_ = 0;  // of expressions
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source, int& line) { return Parser(source, line).block({}); }

}  // namespace finetune::jinja
