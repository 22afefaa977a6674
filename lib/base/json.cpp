#include "base/json.h"

#include <unordered_map>

namespace finetune {
namespace {

// Copying and printing a value recurse, so depth is bounded before parsing.
void check_nesting(std::string_view text, std::string_view source) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += letter == '\\' ? 1 : 0;
    } else if (letter == '[' || letter == '{') {
      if (++depth > kMaxJsonDepth) throw InputError("{}: JSON nested more than {} levels deep.", source, kMaxJsonDepth);
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
}

[[noreturn]] void refuse_json(const Json::exception& error, std::string_view source, std::string_view advice) {
  std::string_view reason = error.what();
  reason.remove_prefix(reason.find("] ") + 2);  // nlohmann's error number
  throw InputError("{}: not valid JSON ({}). {}", source, reason.substr(0, 200), advice);
}

// nlohmann's ordered object searches all its keys at each insertion and copies all its values as it grows, which is
// quadratic. This builder collects an object's members in vectors, and moves them in when the object closes.
class OrderedBuilder final : public OrderedJson::json_sax_t {
 public:
  OrderedBuilder(std::string_view source, bool long_integers)
      : source_(source), long_integers_(long_integers), levels_(1) {}

  OrderedJson result() && { return std::move(levels_.front().values.front()); }

  bool start_array(size_t /*size*/) override { return descend(); }
  bool start_object(size_t /*size*/) override { return descend(); }
  bool end_array() override { return keep(std::move(ascend().values)); }
  bool end_object() override {
    auto [keys, values] = ascend();
    OrderedJson::object_t object;
    object.reserve(keys.size());
    std::unordered_map<std::string_view, OrderedJson*> places;  // a repeated key: first position, last value
    for (size_t i = 0; i < keys.size(); ++i) {
      OrderedJson*& place = places[keys[i]];
      if (place == nullptr) place = &object.emplace_back(keys[i], nullptr).second;
      *place = std::move(values[i]);
    }
    return keep(std::move(object));
  }
  bool key(std::string& name) override {
    levels_.back().keys.push_back(std::move(name));
    return true;
  }
  bool string(std::string& text) override { return keep(std::move(text)); }
  bool number_float(double value, const std::string& spelling) override {
    if (!long_integers_ || spelling.find_first_of(".eE") != std::string::npos) return keep(value);
    return keep(OrderedJson::binary({spelling.begin(), spelling.end()}));
  }
  bool number_unsigned(uint64_t value) override { return keep(value); }
  bool number_integer(int64_t value) override { return keep(value); }
  bool boolean(bool value) override { return keep(value); }
  bool null() override { return keep(nullptr); }
  bool binary(binary_t& bytes) override { return keep(std::move(bytes)); }
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
    refuse_json(error, source_, "Correct it.");
  }

 private:
  struct Level {
    std::vector<std::string> keys;
    OrderedJson::array_t values;
  };

  bool descend() {
    levels_.emplace_back();
    return true;
  }
  Level ascend() {
    Level level = std::move(levels_.back());
    levels_.pop_back();
    return level;
  }
  bool keep(OrderedJson value) {
    levels_.back().values.push_back(std::move(value));
    return true;
  }

  std::string_view source_;
  bool long_integers_;
  std::vector<Level> levels_;  // the whole text, and then each array or object that is open
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source) try {
  check_nesting(text, source);
  return Json::parse(text);
} catch (const Json::exception& error) {
  refuse_json(error, source, "Repair the file or fetch it again.");
}

OrderedJson parse_ordered_json(std::string_view text, std::string_view source, bool long_integers) {
  check_nesting(text, source);
  OrderedBuilder builder(source, long_integers);
  OrderedJson::sax_parse(text, &builder);
  return std::move(builder).result();
}

Json read_json(const fs::path& path) {
  return parse_json(read_file(path, 256, "a JSON file of settings"), path.string());
}

std::string dump_json(const OrderedJson& value, int indent) {
  return value.dump(indent, ' ', false, OrderedJson::error_handler_t::replace);
}

std::string json_as_text(const OrderedJson& value) {
  return value.is_string() ? value.get<std::string>() : dump_json(value);
}

void edit_json(const fs::path& path, const std::function<void(Json&)>& change) {
  if (!fs::exists(path)) return;
  Json content = read_json(path);
  change(content);
  write_file(path, content.dump(2) + "\n");
}

OrderedJson::json_pointer pointer_to(std::string_view key) {
  return OrderedJson::json_pointer("/" + join(split(key, '.'), "/"));
}

OrderedJson at_key(const OrderedJson& value, std::string_view key) {
  const OrderedJson::json_pointer place = pointer_to(key);
  return value.contains(place) ? value[place] : OrderedJson();
}

void write_json(const fs::path& path, const OrderedJson& value) { write_file(path, dump_json(value, 2) + "\n"); }

}  // namespace finetune
