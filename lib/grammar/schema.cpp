#include "grammar/schema.h"

#include <set>

#include "base/strings.h"
#include "base/unicode.h"
#include "data/read/readers.h"

namespace finetune {
namespace {

using Pointer = OrderedJson::json_pointer;
using Words = std::vector<std::string>;

constexpr size_t kMostSchemaBytes = 64 << 10;
constexpr int kMostSchemaDepth = 32;
constexpr size_t kMostPatternBytes = 1000;

// These constrain nothing. `nullable` and `discriminator` are OpenAPI's.
const Words kAnnotations = split(
    "title description default examples example $comment $schema deprecated readOnly writeOnly contentEncoding "
    "contentMediaType nullable discriminator",
    ' ');
// XGrammar reads one of these, and nothing beside it.
const Words kAlone = {"$ref", "const", "enum", "anyOf", "oneOf", "allOf"};
const std::map<std::string, Words> kKeywordsByType = {
    {"object", {"properties", "required", "additionalProperties", "propertyNames", "maxProperties"}},
    {"array", {"items", "prefixItems", "minItems", "maxItems"}},
    {"string", {"minLength", "maxLength", "pattern", "format"}},
    {"number", {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}}};
const Words kTypes = split("object array string number integer boolean null", ' ');
const Words kUnsupported = split(
    "not if then else dependentRequired dependentSchemas dependencies patternProperties minProperties uniqueItems "
    "contains minContains maxContains additionalItems unevaluatedItems unevaluatedProperties $id $anchor $dynamicRef",
    ' ');
const Words kFormats = split(
    "date time date-time duration email hostname ipv4 ipv6 uri uri-reference uri-template uuid json-pointer "
    "relative-json-pointer",
    ' ');

bool is_among(const Words& words, const std::string& word) { return std::ranges::count(words, word) > 0; }

[[noreturn]] void refuse_keyword(const Pointer& place, const std::string& keyword, const std::string& problem) {
  throw SchemaError("`{}` at #{} {}.", utf8_prefix(keyword, 100), utf8_prefix(place.to_string(), 300), problem);
}

// `types` is one name, or a list of names.
bool has_type(const OrderedJson& types, const std::string& name) {
  return std::count(types.begin(), types.end(), name) > 0;
}

bool is_of_type(const OrderedJson& value, const OrderedJson& types) {
  const bool whole = value.is_number() && std::floor(value.get<double>()) == value.get<double>();
  return has_type(types, value.type_name()) || (whole && has_type(types, "integer"));
}

// A schema's pattern may match anywhere in a string, while XGrammar matches the whole string. Widening is left out
// where an anchor may belong to one alternative. XGrammar keeps quotes out of a match only if the pattern is printable
// ASCII.
std::string whole_string_pattern(const std::string& pattern) {
  std::string ascii;
  for (const char32_t code : unicode::codes_of(pattern)) {
    const auto number = static_cast<uint32_t>(code);
    ascii += code >= ' ' && code <= '~' ? std::string(1, static_cast<char>(code)) : fmt::format("\\u{{{:x}}}", number);
  }
  const bool starts = ascii.starts_with('^');
  const bool ends = ascii.ends_with('$');
  if (!starts && !ends) return ".*(?:" + ascii + ").*";
  return ascii.find('|') < ascii.size() ? ascii : (starts ? "" : ".*") + ascii + (ends ? "" : ".*");
}

class SchemaRewriter {
 public:
  OrderedJson rewrite_root(OrderedJson schema) {
    if (schema.is_object()) schema.erase("$id");  // at the root, it changes no reference
    OrderedJson root = rewrite(schema, Pointer(), 0);
    for (const auto& [place, target] : references_) {
      if (!target.starts_with('#') || !places_.contains(target.substr(1)))
        refuse_keyword(place, "$ref", "names no part of this schema. Write it like #/$defs/NAME");
    }
    // XGrammar proves that oneOf's branches exclude each other, but does not look through a reference.
    const OrderedJson before = root;
    for (const auto& [place, target] : references_) {
      if (!place.empty() && !place.parent_pointer().empty() && place.parent_pointer().back() == "oneOf")
        root[place] = before[Pointer(target.substr(1))];
    }
    return root;
  }

 private:
  OrderedJson rewrite(const OrderedJson& given, const Pointer& place, int depth) {
    if (depth > kMostSchemaDepth)
      throw SchemaError("the schema is nested more than {} deep. Flatten it.", kMostSchemaDepth);
    if (given != true && !given.is_object()) {
      throw SchemaError("#{} must be a schema, such as {{\"type\": \"string\"}}.", utf8_prefix(place.to_string(), 300));
    }
    places_.insert(place.to_string());
    OrderedJson schema = OrderedJson::object();
    if (given == true) return schema;
    for (const auto& [keyword, value] : given.items()) {
      if (is_among(kAnnotations, keyword) || keyword.starts_with("x-") || (keyword == "uniqueItems" && value == false))
        continue;
      schema[keyword] = rewrite_value(keyword, value, place, depth + 1);
    }
    const auto alone =
        std::ranges::find_if(kAlone, [&](const std::string& keyword) { return schema.contains(keyword); });
    alone == kAlone.end() ? complete_types(schema, place) : clear_beside(*alone, schema, place);
    return schema;
  }

  OrderedJson rewrite_value(const std::string& keyword, OrderedJson value, const Pointer& place, int depth) {
    const auto require = [&](bool holds, const char* what) {
      if (!holds) refuse_keyword(place, keyword, fmt::format("must be {}", what));
    };
    const bool by_name = is_among({"properties", "$defs", "definitions"}, keyword);
    if (by_name || is_among({"anyOf", "oneOf", "allOf", "prefixItems"}, keyword)) {
      require(by_name ? value.is_object() : value.is_array() && !value.empty(),
              by_name ? "an object" : "a list of schemas");
      require(keyword != "allOf" || value.size() == 1, "one schema, to be enforced. Merge its schemas");
      for (const auto& entry : value.items())
        entry.value() = rewrite(entry.value(), place / keyword / entry.key(), depth);
    } else if (is_among({"items", "additionalProperties", "propertyNames"}, keyword)) {
      if (value != false) value = rewrite(value, place / keyword, depth);
    } else if (keyword == "required") {
      require(value.is_array() && std::all_of(value.begin(), value.end(), std::mem_fn(&OrderedJson::is_string)),
              "a list of names");
    } else if (keyword == "type") {
      const auto is_type = [](const OrderedJson& name) { return is_among(kTypes, json_as_text(name)); };
      require(!value.empty() && std::all_of(value.begin(), value.end(), is_type),
              "object, array, string, number, integer, boolean or \"null\", or a list of these");
    } else if (is_among(kKeywordsByType.at("number"), keyword)) {
      require(value.is_number(), "a number, without quotes");
    } else if (keyword == "$ref") {
      require(value.is_string(), "a string");
      references_.emplace_back(place, value);
    } else if (keyword == "pattern") {
      require(value.is_string() && json_as_text(value).size() <= kMostPatternBytes, "a string of up to 1,000 bytes");
      value = whole_string_pattern(value);
    } else if (keyword.ends_with("Length") || keyword.ends_with("nItems") || keyword.ends_with("xItems")) {
      refuse_unknown(keyword, place);
      require(value.is_number_unsigned(), "a whole number from 0");
    } else {
      refuse_unknown(keyword, place);
    }
    return value;
  }

  static void refuse_unknown(const std::string& keyword, const Pointer& place) {
    if (is_among(kUnsupported, keyword)) refuse_keyword(place, keyword, "cannot be enforced. Remove the keyword");
    Words known = kAlone;
    known.emplace_back("type");
    for (const auto& [type, keywords] : kKeywordsByType) known.insert(known.end(), keywords.begin(), keywords.end());
    if (is_among(known, keyword)) return;
    const std::optional<std::string> meant = nearest(keyword, known);
    refuse_keyword(place, keyword,
                   fmt::format("is not a keyword of JSON Schema. {}", meant ? "Write `" + *meant + "`" : "Remove it"));
  }

  // Only `type` may stand beside a keyword that XGrammar reads alone: it filters values, or agrees with every branch.
  static void clear_beside(const std::string& alone, OrderedJson& schema, const Pointer& place) {
    OrderedJson& own = schema[alone];
    const OrderedJson types = schema.value("type", OrderedJson());
    const auto fits = [&](const OrderedJson& value) { return types.is_null() || is_of_type(value, types); };
    if (alone == "enum" && own.is_array()) std::erase_if(own.get_ref<OrderedJson::array_t&>(), std::not_fn(fits));
    if ((alone == "enum" && own.empty()) || (alone == "const" && !fits(own)))
      refuse_keyword(place, alone, "allows no value of the schema's type. Change the values or the type");
    const auto agrees = [&](const OrderedJson& branch) {
      return branch.is_object() && branch.value("type", OrderedJson()) == types;
    };
    const bool type_holds = alone == "enum" || alone == "const" || std::all_of(own.begin(), own.end(), agrees);
    for (const auto& [keyword, value] : schema.items()) {
      if (is_among({alone, "$defs", "definitions"}, keyword) || (keyword == "type" && type_holds)) continue;
      refuse_keyword(place, keyword,
                     fmt::format("cannot be enforced beside `{}`. Move it inside, or remove it", alone));
    }
  }

  // Without a type, XGrammar would allow any value.
  static void complete_types(OrderedJson& schema, const Pointer& place) {
    for (const auto& [type, keywords] : kKeywordsByType) {
      const bool implied =
          std::ranges::any_of(keywords, [&](const std::string& keyword) { return schema.contains(keyword); });
      if (implied && !schema.contains("type")) schema["type"] = type;
    }
    const OrderedJson types = schema.value("type", OrderedJson());
    if (has_type(types, "object")) complete_object(schema, place);
    if (has_type(types, "array") && !schema.contains("items") && !schema.contains("prefixItems"))
      schema["items"] = true;
    if (!has_type(types, "string") || !schema.contains("format")) return;
    if (schema.contains("pattern"))
      refuse_keyword(place, "format", "cannot be enforced beside `pattern`. Keep only one");
    if (!is_among(kFormats, json_as_text(schema["format"])))
      refuse_keyword(place, "format",
                     fmt::format("cannot be enforced as {}. Use one of {}",
                                 utf8_prefix(dump_json(schema["format"]), 100), join(kFormats)));
  }

  // XGrammar writes only the listed properties, unless additionalProperties is given.
  static void complete_object(OrderedJson& schema, const Pointer& place) {
    const OrderedJson others = schema.value("additionalProperties", OrderedJson(true));
    if (!schema.contains("properties")) schema["additionalProperties"] = others;
    for (const std::string& name : schema.value("required", Words())) {
      if (schema["properties"].contains(name)) continue;
      if (others == false)
        refuse_keyword(
            place, "required",
            fmt::format("has `{}`, which is not among the properties. Add it there", utf8_prefix(name, 100)));
      schema["properties"][name] = others;
    }
    if (schema.contains("propertyNames") && schema.contains("properties"))
      refuse_keyword(place, "propertyNames", "cannot be enforced beside `properties` or `required`. Keep only one");
  }

  std::set<std::string> places_;                             // of the subschemas
  std::vector<std::pair<Pointer, std::string>> references_;  // each $ref's place, and its value
};

}  // namespace

OrderedJson enforceable_schema(const OrderedJson& schema) {
  if (const size_t bytes = dump_json(schema).size(); bytes > kMostSchemaBytes) {
    throw SchemaError("the schema has {}, and the limit is {}. Shorten it.", format_bytes(static_cast<int64_t>(bytes)),
                      format_bytes(kMostSchemaBytes));
  }
  return SchemaRewriter().rewrite_root(schema);
}

OrderedJson read_schema_file(const fs::path& path) try {
  OrderedJson schema =
      parse_ordered_json(decode_text(read_file(path, 1, "a JSON Schema"), path.string(), {}), path.string());
  for (const char* wrapper : {"json_schema", "schema"})
    if (schema.contains(wrapper)) schema = OrderedJson(schema[wrapper]);
  return enforceable_schema(schema);
} catch (const SchemaError& error) {
  throw ConfigError("{}: {}", path.string(), error.what());
}

}  // namespace finetune
