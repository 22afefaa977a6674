#include "text/chat/fields.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/from_json.h"

namespace finetune::chat {

OrderedJson unpacked(const OrderedJson& value, std::string_view what) {
  if (!value.is_string()) return value;
  if (is_blank(value)) return nullptr;
  const auto& text = value.get_ref<const std::string&>();
  OrderedJson parsed = jinja::parse_exactly(text);
  if (parsed.is_discarded()) parse_json(text, what);  // for its messages
  return parsed;
}

OrderedJson without_nulls(const OrderedJson& object) {
  OrderedJson::object_t kept;
  for (const auto& member : object.get_ref<const OrderedJson::object_t&>()) {
    if (!member.second.is_null()) kept.push_back(member);
  }
  return kept;
}

OrderedJson take(OrderedJson& object, const std::string& key) {
  if (!object.contains(key)) return nullptr;
  OrderedJson value = std::move(object[key]);
  object.erase(key);
  return value;
}

bool is_blank(const OrderedJson& value) {
  return value.is_string() ? trim(value.get_ref<const std::string&>()).empty() : value.empty();
}

std::string quoted_name(std::string_view name) { return dump_json(utf8_prefix(name, 60)); }

void remark_on_other_keys(const OrderedJson& object, std::initializer_list<std::string_view> known,
                          std::string_view owner, Conversation& conversation) {
  for (const auto& [key, value] : object.get_ref<const OrderedJson::object_t&>()) {
    if (is_blank(value) || std::ranges::count(known, key) > 0) continue;
    conversation.remarks.push_back({fmt::format("Nothing reads the key {} of {}", quoted_name(key), owner),
                                    "Rename it as docs/conversations.md says, or remove it."});
  }
}

}  // namespace finetune::chat
