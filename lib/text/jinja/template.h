#pragma once

#include "base/strings.h"
#include "text/jinja/value.h"

namespace finetune::jinja {

struct Expression {
  enum class Kind {  // and the operands of each kind
    Literal,
    Variable,
    List,         // the items
    Tuple,        // the items
    Dict,         // key, value, key, value...
    Attribute,    // object
    Subscript,    // object, index
    Slice,        // object, start, stop, step
    Call,         // function, arguments...
    Method,       // object, arguments...
    Filter,       // subject, arguments...
    Test,         // subject, arguments...
    Not,          // operand
    And,          // left, right
    Or,           // left, right
    Binary,       // left, right
    Conditional,  // condition, if true, if false
  };

  Kind kind = Kind::Literal;
  std::string name;  // of the variable, attribute, method, filter, test or operator
  std::vector<Expression> operands;
  std::vector<std::string> keywords;  // the names of the last operands
  Value literal;
  int height = 0;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Kind {  // and the names; expressions; blocks of each kind
    Print,           // none; what to print; none
    If,              // none; the conditions; one for each, and the else
    For,             // the targets; the items, and which to keep; the body, and the else
    Set,             // the targets; the value; none
    SetAttribute,    // namespace, attribute; the value; none
    Capture,         // the target; none; the body
    Macro,           // the macro and its parameters; the defaults; the body
    Generation,      // none; none; the body
    Break,
    Continue,
  };

  Kind kind;
  int line;
  std::vector<std::string> names;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

struct Token {
  // "{{", "}}", "{%" and "%}" are symbols.
  enum class Kind { Text, Name, Symbol, String, Integer, Float, End };

  Kind kind;
  std::string text;  // for a string, without quotes and with escapes resolved
  int line;
};

// With trim_blocks and lstrip_blocks on, as in Transformers. Both functions keep `line` current, for error messages.
std::vector<Token> tokenize(std::string_view source, int& line);
Block parse(std::string_view source, int& line);

// The text, and where its parts came from.
struct Rendering {
  struct Iteration {
    const Dict* item;  // may dangle: for comparing addresses only
    Span bytes;
  };

  std::string text;
  std::vector<Span> generated;        // by {% generation %} blocks
  std::vector<Iteration> iterations;  // of the outermost loops over dicts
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
