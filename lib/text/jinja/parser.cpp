#include "text/jinja/parser.h"

#include <algorithm>

#include "text/jinja/budget.h"
#include "text/jinja/expression_parser.h"

namespace finetune::jinja {
namespace {

using StatementKind = Statement::Kind;

class Parser {
 public:
  Parser(std::string_view source, int& line) : in_(tokenize(source, line), line) {}

  // Up to the name of one of the closing tags; with none, up to the end.
  Block block(std::initializer_list<std::string_view> closings) {
    const Nested nested(depth_);
    Block statements;
    while (true) {
      const Token& token = in_.next();
      if (token.kind == Token::Kind::End) {
        if (closings.size() == 0) return statements;
        throw InputError("the tag `{}` is missing", *closings.begin());
      }
      if (token.kind == Token::Kind::Text) {
        statements.push_back({StatementKind::Print, token.line, {}, {Expression{.literal = token.text}}});
      } else if (token.text == "{{") {
        statements.push_back({StatementKind::Print, token.line, {}, {in_.tuple()}});
        in_.expect("}}");
      } else if (std::ranges::any_of(closings, [&](std::string_view closing) { return in_.at(closing); })) {
        return statements;
      } else {
        statements.push_back(tag(token.line));
        in_.expect("%}");
      }
    }
  }

 private:
  // Each of these stops before the last tag's "%}".
  Statement tag(int line) {
    const std::string name = in_.name();
    if (name == "if") return condition({StatementKind::If, line});
    if (name == "for") return loop({StatementKind::For, line});
    if (name == "set") return assignment({StatementKind::Set, line});
    if (name == "macro") return macro({StatementKind::Macro, line});
    if (name == "generation") return enclose({StatementKind::Generation, line}, "endgeneration");
    if (name == "break" && in_loop_) return {StatementKind::Break, line};
    if (name == "continue" && in_loop_) return {StatementKind::Continue, line};
    throw InputError("the tag `{}` is not supported here", name);
  }

  Block body(std::initializer_list<std::string_view> closings) {
    in_.expect("%}");
    return block(closings);
  }

  // Adds a body that "break" cannot leave.
  Statement enclose(Statement statement, std::string_view closing) {
    const bool in_loop = std::exchange(in_loop_, false);
    statement.blocks.push_back(body({closing}));
    in_loop_ = in_loop;
    in_.expect(closing);
    return statement;
  }

  std::vector<std::string> targets() {
    const bool bracketed = in_.accept("(");
    std::vector<std::string> names = {in_.name()};
    while (in_.accept(",")) names.push_back(in_.name());
    if (bracketed) in_.expect(")");
    return names;
  }

  Statement condition(Statement statement) {
    do {
      statement.expressions.push_back(in_.disjunction());
      statement.blocks.push_back(body({"endif", "elif", "else"}));
    } while (in_.accept("elif"));
    statement.blocks.push_back(in_.accept("else") ? body({"endif"}) : Block());
    in_.expect("endif");
    return statement;
  }

  Statement loop(Statement statement) {
    statement.names = targets();
    in_.expect("in");
    statement.expressions.push_back(in_.disjunction());
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    const bool in_loop = std::exchange(in_loop_, true);
    statement.blocks.push_back(body({"endfor", "else"}));
    in_loop_ = in_loop;
    statement.blocks.push_back(in_.accept("else") ? body({"endfor"}) : Block());
    in_.expect("endfor");
    return statement;
  }

  Statement assignment(Statement statement) {
    statement.names = targets();
    if (statement.names.size() == 1 && in_.at("%}")) {
      statement.kind = StatementKind::Capture;
      return enclose(std::move(statement), "endset");
    }
    if (statement.names.size() == 1 && in_.accept(".")) {
      statement.kind = StatementKind::SetAttribute;
      statement.names.push_back(in_.name());
    }
    in_.expect("=");
    statement.expressions.push_back(in_.tuple());
    return statement;
  }

  Statement macro(Statement statement) {
    statement.names.push_back(in_.name());
    in_.expect("(");
    while (!in_.at(")")) {
      statement.names.push_back(in_.name());
      statement.expressions.push_back(in_.accept("=") ? in_.expression() : Expression());
      if (!in_.accept(",")) break;
    }
    in_.expect(")");
    return enclose(std::move(statement), "endmacro");
  }

  ExpressionParser in_;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source, int& line) { return Parser(source, line).block({}); }

}  // namespace finetune::jinja
