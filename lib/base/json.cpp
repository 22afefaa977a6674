#include "base/json.h"

#include "base/error.h"

namespace finetune {
namespace {

// Copying and printing a value recurse, so depth is bounded before parsing.
bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += letter == '\\' ? 1 : 0;
    } else if (letter == '[' || letter == '{') {
      if (++depth > kMaxJsonDepth) return true;
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
  return false;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  if (nests_too_deeply(text)) throw InputError("{}: JSON nested more than {} levels deep.", source, kMaxJsonDepth);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);  // the library's error number
    throw InputError("{}: not valid JSON ({}). Repair the file or fetch it again.", source, reason.substr(0, 200));
  }
}

Json read_json(const fs::path& path) { return parse_json(read_file(path), path.string()); }

std::string dump_json(const OrderedJson& value, int indent) {
  return value.dump(indent, ' ', false, OrderedJson::error_handler_t::replace);
}

void edit_json(const fs::path& path, const std::function<void(Json&)>& change) {
  if (!fs::exists(path)) return;
  Json content = read_json(path);
  change(content);
  write_file(path, content.dump(2) + "\n");
}

void write_json(const fs::path& path, const OrderedJson& value) { write_file(path, dump_json(value, 2) + "\n"); }

}  // namespace finetune
