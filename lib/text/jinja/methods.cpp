#include "text/jinja/methods.h"

#include <algorithm>
#include <cstring>

#include "base/unicode.h"
#include "text/jinja/budget.h"
#include "text/jinja/print.h"

namespace finetune::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

Value strip(std::string_view name, std::string_view text, const Arguments& arguments) {
  const Value characters = arguments.bind("chars")[0];
  const auto strips = [&](char32_t code) {
    if (!characters.given()) return is_space(code);
    std::string character;
    unicode::append(character, code);
    return find(characters.string(), character) != kNotFound;
  };
  if (name != "rstrip") text = unicode::strip_left(text, strips);
  return name == "lstrip" ? text : unicode::strip_right(text, strips);
}

// A count that is negative or left out is no limit.
size_t limit(const Value& count) { return count.defined() && count.integer() >= 0 ? count.integer() : SIZE_MAX; }

Values split_at(std::string_view text, std::string_view separator, size_t splits) {
  if (separator.empty()) throw InputError("an empty separator is not supported");
  Values parts;
  for (size_t at = 0; parts.size() < splits && (at = find(text, separator)) != kNotFound;) {
    parts.emplace_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  parts.emplace_back(text);
  return parts;
}

Values split_words(std::string_view text, size_t splits) {
  Values words;
  while (!(text = unicode::strip_left(text, is_space)).empty()) {
    const auto in_word = [&](char32_t code) { return words.size() == splits || !is_space(code); };
    const std::string_view rest = unicode::strip_left(text, in_word);
    words.emplace_back(text.substr(0, text.size() - rest.size()));
    text = rest;
  }
  return words;
}

Value split(std::string_view text, const Arguments& arguments) {
  const auto [separator, splits] = arguments.bind("sep", "maxsplit");
  return Sequence{separator.given() ? split_at(text, separator.string(), limit(splits))
                                    : split_words(text, limit(splits))};
}

std::string join(std::string_view separator, const Values& parts) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) append(text, separator);
    append(text, parts[i].string());
  }
  return text;
}

Value replace(std::string_view text, const Arguments& arguments) {
  const auto [from, to, count] = arguments.bind("old", "new", "count");
  return join(to.string(), split_at(text, from.string(), limit(count)));
}

Value has_affix(std::string_view name, std::string_view text, const Arguments& arguments) {
  const Value affixes = arguments.bind("affix")[0];
  return std::ranges::any_of(affixes.is<Sequence>() ? affixes.items() : Values{affixes}, [&](const Value& affix) {
    return name == "startswith" ? text.starts_with(affix.string()) : text.ends_with(affix.string());
  });
}

Value change_case(std::string_view name, std::string_view text) {
  std::string result;
  bool after_letter = false;
  for (; !text.empty(); text.remove_prefix(unicode::first(text).size)) {
    const char32_t upper = unicode::to_upper(unicode::first(text).code);
    const char32_t lower = unicode::to_lower(unicode::first(text).code);
    const bool capital =
        name == "upper" || (name == "capitalize" && result.empty()) || (name == "title" && !after_letter);
    unicode::append(result, capital ? upper : lower);
    after_letter = upper != lower;
  }
  return result;
}

Value string_method(std::string_view name, std::string_view text, const Arguments& arguments) {
  if (name == "strip" || name == "lstrip" || name == "rstrip") return strip(name, text, arguments);
  if (name == "startswith" || name == "endswith") return has_affix(name, text, arguments);
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title") return change_case(name, text);
  if (name == "split") return split(text, arguments);
  if (name == "replace") return replace(text, arguments);
  if (name == "join") return join(text, arguments.bind("iterable")[0].items());
  if (name == "count") return int64_t{std::ssize(split_at(text, arguments.bind("sub")[0].string(), SIZE_MAX)) - 1};
  if (name == "find") {
    const size_t at = find(text, arguments.bind("sub")[0].string());
    return at == kNotFound ? int64_t{-1} : static_cast<int64_t>(unicode::length(text.substr(0, at)));
  }
  throw InputError("the method `{}` of a string is not supported", name);
}

Value dict_method(std::string_view name, const Dict& dict, const Arguments& arguments) {
  if (name == "get") {
    const Value* found = dict.find(arguments.bind("key", "default")[0]);
    if (found != nullptr) return *found;
    return arguments.positional.size() == 2 ? arguments.positional[1] : None{};
  }
  Sequence result;
  for (const auto& [key, value] : dict.entries) {
    if (name == "items") {
      result.items.emplace_back(Sequence{{key, value}, Sequence::Kind::Tuple});
    } else {
      result.items.push_back(name == "keys" ? key : value);
    }
  }
  return result;
}

}  // namespace

Value call_method(std::string_view name, const Value& object, const Arguments& arguments) {
  if (object.is<std::string>()) return string_method(name, object.string(), arguments);
  if (object.is<Dict>() && is_dict_method(name)) return dict_method(name, object.dict(), arguments);
  throw InputError("the method `{}` of {} is not supported", name, object.describe());
}

bool is_dict_method(std::string_view name) {
  return name == "get" || name == "items" || name == "keys" || name == "values";
}

bool is_space(char32_t code) { return unicode::is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

size_t find(std::string_view text, std::string_view part) {
  const void* found = memmem(text.data(), text.size(), part.data(), part.size());
  return found == nullptr ? kNotFound : static_cast<const char*>(found) - text.data();
}

}  // namespace finetune::jinja
