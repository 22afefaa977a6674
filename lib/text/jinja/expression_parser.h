#pragma once

#include <initializer_list>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace finetune::jinja {

// A cursor over the tokens that can read an expression, with Jinja's precedence.
class ExpressionParser {
 public:
  // `line` follows the work, for an error's message.
  ExpressionParser(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  // Words are symbols and names.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string name();

  Expression tuple();  // "a" or "a, b"
  Expression expression();
  Expression disjunction();  // an expression without "if"

 private:
  [[noreturn]] void unexpected(std::string_view wanted);
  bool at_any(std::initializer_list<std::string_view> words) const;

  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(size_t level);
  Expression signed_operand();
  Expression filtered(Expression subject);
  Expression test(Expression subject);
  Expression postfix(Expression object);
  Expression subscript(Expression object);
  Expression call(Expression callee);
  Expression primary();
  Expression collection(Expression::Kind kind, std::string_view closing);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int& line_;
  int depth_ = 0;
};

}  // namespace finetune::jinja
