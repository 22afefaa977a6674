#include "text/chat/masks.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "text/chat/fields.h"

namespace finetune::chat {
namespace {

std::optional<bool> truth_of(const OrderedJson& value) {
  const std::string word = value.is_string() ? ascii_lower(trim(value.get_ref<const std::string&>())) : "";
  if (value == true || value == 1 || word == "true" || word == "1") return true;
  if (value == false || value == 0 || word == "false" || word == "0") return false;
  return std::nullopt;
}

}  // namespace

std::optional<bool> take_flags(OrderedJson& object, Conversation& conversation) {
  std::optional<bool> learned;
  if (object.contains("weight")) {
    const std::optional<bool> weight = truth_of(object["weight"]);
    if (!weight) {
      throw InputError("its weight is {}. Use 1 to learn the turn, or 0 not to.", dump_json(object["weight"]));
    }
    if (!*weight) learned = false;  // 1 is the default, which some tools write on every turn
  }
  for (const std::string key : {"train", "training", "loss", "loss_weight", "loss_mask", "masked"}) {
    const OrderedJson value = take(object, key);
    const std::optional<bool> truth = truth_of(value);
    if (!truth && !is_blank(value)) {
      conversation.remarks.push_back(
          {fmt::format("The key {} is neither true nor false, so it is not read", quoted_name(key)),
           "Use true or 1, and false or 0: turns cannot be weighted."});
    }
    if (!truth || (key == "masked" && !*truth)) continue;
    learned = learned.value_or(true) && key != "masked" && *truth;
    if (!*learned) conversation.corrections.insert(fmt::format("`{}` says which turns are learned", key));
  }
  return learned;
}

std::vector<Piece> take_ranges(OrderedJson& message) {
  OrderedJson ranges = take(message, "train_detail");
  if (ranges.empty()) ranges = take(message, "training_detail");
  if (ranges.empty() || !message["content"].is_string()) return {};
  std::string_view rest = message["content"].get_ref<const std::string&>();
  const size_t length = unicode::length(rest);
  std::vector<int> changes(length + 1);  // in how many learned ranges a character is, less the one before
  for (const OrderedJson& range : ranges) {
    const auto get = [&](const char* key) { return range.contains(key) ? range[key] : OrderedJson(); };
    const OrderedJson first = get("begin_offset");
    const OrderedJson last = get("end_offset");  // included
    const std::optional<bool> learned = truth_of(get(range.contains("train") ? "train" : "training"));
    if (!first.is_number_unsigned() || !last.is_number_unsigned() || !learned) {
      throw InputError(
          R"(its train_detail is malformed. Write [{{"begin_offset": 0, "end_offset": 8, "train": true}}].)");
    }
    if (!*learned || last < first || first >= length) continue;
    ++changes[first.get<size_t>()];
    --changes[std::min(last.get<size_t>(), length - 1) + 1];
  }
  std::vector<Piece> pieces;
  int covering = 0;
  for (size_t character = 0; character < length; ++character) {
    covering += changes[character];
    if (pieces.empty() || pieces.back().learned != (covering > 0)) pieces.push_back({"", covering > 0});
    const size_t bytes = unicode::first(rest).size;
    pieces.back().text += rest.substr(0, bytes);
    rest.remove_prefix(bytes);
  }
  return pieces;
}

}  // namespace finetune::chat
