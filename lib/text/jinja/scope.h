#pragma once

#include <string_view>
#include <unordered_map>

#include "text/jinja/syntax.h"

namespace finetune::jinja {

// The variables of the template, of one pass of a loop or of one call of a macro. Names must outlive the scope.
class Scope {
 public:
  explicit Scope(Scope* parent) : parent_(parent), depth_(parent == nullptr ? own_depth_ : parent->depth_) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  Value get(std::string_view name) const;
  void set(std::string_view name, Value value);
  // With several names, the value's items.
  void unpack(const std::vector<std::string>& names, const Value& value);

  Value evaluate(const Expression& expression) const;
  // The rendering's depth of recursion, through statements, expressions and macros alike.
  int& depth() const { return depth_; }

 private:
  Values evaluate_all(std::span<const Expression> expressions) const;
  Value evaluate_call(const Expression& call) const;

  const Scope* parent_;
  std::unordered_map<std::string_view, Value> variables_;
  int own_depth_ = 0;
  int& depth_;
};

}  // namespace finetune::jinja
