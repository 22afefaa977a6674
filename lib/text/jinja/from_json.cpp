#include "text/jinja/from_json.h"

namespace finetune::jinja {

OrderedJson parse_exactly(std::string_view text) try {
  return parse_ordered_json(text, "", /*long_integers=*/true);
} catch (const InputError&) {
  return OrderedJson::value_t::discarded;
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
