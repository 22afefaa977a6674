#include "text/jinja/from_json.h"

#include <unordered_map>

namespace finetune::jinja {
namespace {

class ExactBuilder : public OrderedJson::json_sax_t {
 public:
  explicit ExactBuilder(OrderedJson& root) : member_(&root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& spelling) override {
    if (spelling.find_first_of(".eE") != std::string::npos) return add(value);
    return add(OrderedJson::binary({spelling.begin(), spelling.end()}));
  }
  bool string(std::string& text) override { return add(std::move(text)); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(OrderedJson::object()); }
  bool start_array(size_t /*size*/) override { return open(OrderedJson::array()); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  // The library's ordered objects search all their keys for each new one.
  bool key(std::string& name) override {
    OrderedJson::object_t::Container& members = open_.back().value->get_ref<OrderedJson::object_t&>();
    const auto [place, is_new] = open_.back().places.try_emplace(name, members.size());
    if (is_new) members.emplace_back(name, nullptr);
    member_ = &members[place->second].second;
    return true;
  }
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const OrderedJson::exception& /*error*/) override {
    return false;
  }

 private:
  struct Open {
    OrderedJson* value;
    std::unordered_map<std::string, size_t> places;
  };

  bool add(OrderedJson value) {
    if (!open_.empty() && open_.back().value->is_array()) member_ = &open_.back().value->emplace_back();
    *member_ = std::move(value);
    return true;
  }

  bool open(OrderedJson container) {
    add(std::move(container));
    open_.push_back({member_});
    return open_.size() <= kMaxJsonDepth;
  }

  OrderedJson* member_;  // where the next value goes
  std::vector<Open> open_;
};

}  // namespace

OrderedJson parse_exactly(std::string_view text) {
  OrderedJson root;
  ExactBuilder builder(root);
  if (!OrderedJson::sax_parse(text, &builder)) root = OrderedJson::value_t::discarded;
  return root;
}

Value from_json(const OrderedJson& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_binary()) return LongInteger{{json.get_binary().begin(), json.get_binary().end()}};
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return LongInteger{json.dump()};
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    Sequence list;
    for (const OrderedJson& item : json) list.items.push_back(from_json(item));
    return list;
  }
  if (!json.is_object()) return None{};
  Dict dict;
  for (const auto& [key, value] : json.get_ref<const OrderedJson::object_t&>())
    dict.entries.emplace_back(key, from_json(value));
  return dict;
}

}  // namespace finetune::jinja
