#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/error.h"

// Python's values, as templates see them. A misuse is an InputError whose message is a clause, without a place.
namespace finetune::jinja {

class Value;
struct Arguments;
using Values = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

struct Undefined {
  std::string name;
};

struct None {};

// One beyond 64 bits, such as a parcel's number. It can be printed, but not computed with.
struct LongInteger {
  std::string digits;
};

struct Sequence {
  enum class Kind { List, Tuple, Generator };

  Values items;
  Kind kind = Kind::List;
};

struct Dict {
  Entries entries;  // in the order of insertion

  const Value* find(const Value& key) const;
  const Value* find(std::string_view key) const;
  void set(Value key, Value value);
};

// The one value that can change.
struct Namespace {
  mutable Dict attributes;
};

struct Function {
  std::function<Value(const Arguments&)> call;
};

// Cheap to copy. Namespaces and functions may not be put inside other values: so there are no cycles, and no macro
// outlives its scope.
class Value {
 public:
  Value() = default;  // undefined
  Value(Undefined undefined);
  Value(None none) : data_(none) {}
  Value(bool truth) : data_(truth) {}
  Value(int64_t number) : data_(number) {}
  Value(double number) : data_(number) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Sequence sequence);
  Value(Dict dict);
  Value(Namespace space);
  Value(Function function);
  Value(LongInteger number);

  // Null unless the value has that type.
  template <typename T>
  const T* as() const {
    if constexpr (std::is_trivial_v<T>) {
      return std::get_if<T>(&data_);
    } else {
      const auto* shared = std::get_if<Shared<T>>(&data_);
      return shared == nullptr ? nullptr : shared->get();
    }
  }
  template <typename T>
  bool is() const {
    return as<T>() != nullptr;
  }
  bool defined() const { return !std::holds_alternative<Shared<Undefined>>(data_); }
  bool given() const { return defined() && !is<None>(); }
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }

  // These fail on a value of another type.
  const std::string& string() const;
  int64_t integer() const;
  double number() const;
  const Dict& dict() const;
  Values items() const;  // what a loop over it visits
  int64_t length() const;

  bool truthy() const;
  // For messages: "a list", "the undefined `content`".
  std::string describe() const;
  // Fails unless the value may be put inside another, and returns the depth of that other.
  int container_depth() const;

 private:
  template <typename T>
  using Shared = std::shared_ptr<const T>;

  [[noreturn]] void expected(std::string_view what) const;

  std::variant<Shared<Undefined>, None, bool, int64_t, double, Shared<std::string>, Shared<Sequence>, Shared<Dict>,
               Shared<Namespace>, Shared<Function>, Shared<LongInteger>>
      data_;
  int depth_ = 0;
};

bool equal(const Value& a, const Value& b);
bool less(const Value& a, const Value& b);

struct Arguments {
  Values positional;
  Dict named;

  // The values of the parameters, undefined where left out.
  Values match(std::span<const std::string_view> parameters) const;

  template <typename... Names>
  auto bind(const Names&... parameters) const {
    std::array<Value, sizeof...(Names)> values;
    Values matched = match(std::array<std::string_view, sizeof...(Names)>{parameters...});
    std::move(matched.begin(), matched.end(), values.begin());
    return values;
  }
};

}  // namespace finetune::jinja
