#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <variant>

#include "base/error.h"
#include "base/json.h"

namespace finetune::jinja {

// A template comes with a downloaded model, so its time, stack and memory are all bounded.

constexpr size_t kMaxSourceBytes = 1 << 20;
constexpr size_t kMaxTextBytes = 64 << 20;  // any one string, and the output
constexpr int kMaxDepth = 300;              // of syntax, of evaluation and of values
constexpr size_t kMaxSteps = 10'000'000;
constexpr size_t kBytesPerStep = 64;

// Limits this thread's work during the object's lifetime. A step is one operation, one item or kBytesPerStep of text.
class Budget {
 public:
  explicit Budget(size_t steps) : steps_(steps) { current = this; }
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget() { current = nullptr; }

  static void spend(size_t steps);
  static void spend_bytes(size_t bytes) { spend(1 + bytes / kBytesPerStep); }

 private:
  static inline thread_local Budget* current = nullptr;
  size_t steps_;
  size_t spent_ = 0;
};

void check_depth(int depth);

// One level of recursion.
class Nested {
 public:
  explicit Nested(int& depth) : depth_(depth) { check_depth(++depth_); }
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;
  ~Nested() { --depth_; }

 private:
  int& depth_;
};

// Python's values, as templates see them. A misuse is an InputError, to which Template adds the file and line.

class Value;
struct Arguments;
using Values = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

struct Undefined {
  std::string name;
};

struct None {};

// An integer beyond 64 bits, such as a tracking number, which can be printed but not computed with.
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

// The only mutable value.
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
  Value(Undefined undefined) : data_(std::make_shared<const Undefined>(std::move(undefined))) {}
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
  Value(Function function) : data_(std::make_shared<const Function>(std::move(function))) {}
  Value(LongInteger number) : data_(std::make_shared<const LongInteger>(std::move(number))) {}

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
  Values items() const;  // what a loop over the value visits
  int64_t length() const;

  bool truthy() const;
  // For messages: "a list", "the undefined `content`".
  std::string describe() const;
  // Fails unless the value may be put inside another, and returns the depth that the container would have.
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

// Parses valid JSON as Python does: keys keep their order, and integers every digit.
// Invalid JSON gives a discarded value.
OrderedJson parse_exactly(std::string_view text);

Value from_json(const OrderedJson& json);

// Appends, within kMaxTextBytes and the Budget.
void append(std::string& text, std::string_view more);

std::string to_text(const Value& value);  // exactly as Python's str()

struct JsonStyle {
  std::optional<std::string> indent;  // if absent, the JSON is one line
  std::string item_separator;
  std::string key_separator;
  bool ensure_ascii;
  bool sort_keys;
};

std::string to_json(const Value& value, const JsonStyle& style);  // json.dumps()

}  // namespace finetune::jinja
