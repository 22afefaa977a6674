#include "report/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/strings.h"

namespace finetune {

std::string show(const Json& value) {
  if (value.is_null()) return "-";
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_number_float()) return dump_json(value);
  const auto number = value.get<double>();
  return std::abs(number) >= 1000 && std::abs(number) < 1e12 ? fmt::format("{:.0f}", number)
                                                             : fmt::format("{:.4g}", number);
}

std::string format_table(const TextRows& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], printable(row[i]).size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) text += fmt::format("{:{}}  ", printable(row[i]), widths[i]);
    text += printable(row.back()) + "\n";
  }
  return text;
}

std::string format_csv(const TextRows& rows) {
  std::string text;
  for (const auto& row : rows) {
    for (const std::string& cell : row) {
      const bool formula = cell.find_first_of("\t\r") == 0 || trim(cell).find_first_of("=+-@") == 0;
      text += formula ? "\"'" : "\"";
      for (const char letter : cell) text.append(letter == '"' ? 2 : 1, letter);
      text += &cell == &row.back() ? "\"\r\n" : "\",";
    }
  }
  return text;
}

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    const bool markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    escaped += markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

}  // namespace finetune
