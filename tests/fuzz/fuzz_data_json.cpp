// The JSON scanner against nlohmann/json: all that the library accepts must read as the same value.

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "data/read/json_scanner.h"

using namespace finetune;

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string_view text(data, size);
  // The library skips a byte-order mark, which decode_text does for the scanner, and has no limit on depth.
  const bool comparable = !text.starts_with("\uFEFF") && Json::accept(text) &&
                          std::ranges::count(text, '[') + std::ranges::count(text, '{') <= 128;
  std::string cell;
  try {
    const Cell::Kind kind = JsonScanner(text, "file").read_cell(cell);
    if (!comparable) return 0;
    const Json ours = kind == Cell::Kind::Json ? Json::parse(cell) : kind == Cell::Kind::Text ? Json(cell) : Json();
    ensure(ours == Json::parse(text), "both read the same value");
  } catch (const InputError&) {
    ensure(!comparable, "valid JSON is accepted");
  }
  return 0;
}
