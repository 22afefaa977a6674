#pragma once

#include <string>
#include <vector>

#include "text/jinja/value.h"

namespace finetune::jinja {

struct Expression {
  enum class Kind {  // its operands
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
  enum class Kind {  // its names; expressions; blocks
    Print,           // none; what to print; none
    If,              // none; the conditions; one for each, and the else
    For,             // the targets; the items, and which to keep; the body, and the else
    Set,             // the targets; the value; none
    SetAttribute,    // namespace, attribute; the value; none
    Capture,         // the target; none; the body
    Macro,           // its own, and the parameters'; their defaults; the body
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

}  // namespace finetune::jinja
