#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"

namespace finetune {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;  // for what people read; look-ups are linear

constexpr int kMaxJsonDepth = 256;

// Broken or too deeply nested JSON is an InputError that names `source`.
Json parse_json(std::string_view text, std::string_view source);
// As parse_json, but keeps the order of keys, in linear time.
// With `long_integers`, an integer beyond 64 bits keeps its digits, in a binary value (which JSON text never gives).
OrderedJson parse_ordered_json(std::string_view text, std::string_view source, bool long_integers = false);
Json read_json(const fs::path& path);

// Broken UTF-8 becomes U+FFFD. A negative indent gives one line.
std::string dump_json(const OrderedJson& value, int indent = -1);
// A string without its quotes; any other value as one line of JSON.
std::string json_as_text(const OrderedJson& value);
// Where a dotted key, such as adapter.r, stands in nested objects.
OrderedJson::json_pointer pointer_to(std::string_view key);
// The value under a dotted key, or null.
OrderedJson at_key(const OrderedJson& value, std::string_view key);
void write_json(const fs::path& path, const OrderedJson& value);

// Does nothing if the file does not exist.
void edit_json(const fs::path& path, const std::function<void(Json&)>& change);

// The keys of an object in a model's JSON file. Null counts as absent; a wrong value is an InputError.
class Fields {
 public:
  Fields(Json object, std::string source) : object_(std::move(object)), source_(std::move(source)) {
    if (!object_.is_object()) throw InputError("{}: must be a JSON object. Fetch the file again.", source_);
  }

  bool has(const std::string& key) const { return object_.contains(key) && !object_[key].is_null(); }

  template <typename T>
  T get(const std::string& key, const std::optional<T>& fallback = std::nullopt) const {
    if (!has(key)) return fallback ? *fallback : fail<T>(key, "is missing");
    try {
      return object_[key].get<T>();
    } catch (const Json::exception&) {
      return fail<T>(key, "has the wrong type");
    }
  }

  int64_t count(const std::string& key, std::optional<int64_t> fallback = std::nullopt, int64_t most = 1 << 24) const {
    const auto value = get<double>(key, fallback);
    if (value < 1 || value > static_cast<double>(most) || value != static_cast<double>(static_cast<int64_t>(value)))
      fail(key, fmt::format("must be a whole number from 1 to {}", most));
    return static_cast<int64_t>(value);
  }

  double positive(const std::string& key, std::optional<double> fallback = std::nullopt) const {
    const auto value = get<double>(key, fallback);
    return value > 0 ? value : fail<double>(key, "must be above 0");
  }

  Fields object(const std::string& key) const { return {get<Json>(key, Json::object()), source_ + ": " + key}; }
  const Json& json() const { return object_; }
  const std::string& source() const { return source_; }

  template <typename T = void>
  [[noreturn]] T fail(const std::string& key, const std::string& problem) const {
    throw InputError("{}: `{}` {}. Repair the file or fetch it again.", source_, key, problem);
  }

 private:
  Json object_;
  std::string source_;
};

}  // namespace finetune
