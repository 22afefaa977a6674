#include "report/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/regex.h"
#include "base/strings.h"

namespace finetune {
namespace {

bool is_formula(const std::string& cell) {
  static const Regex kNumber(R"( *[-+]([0-9][0-9,]*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?%?\s*)");
  if (cell.find_first_of("\t\r") == 0) return true;
  constexpr size_t kLongestNumber = 400;
  return trim(cell).find_first_of("=+-@") == 0 && (cell.size() > kLongestNumber || !kNumber.matches_whole(cell));
}

// A nested value, such as a label's probability, gets a column of its own.
TextRows tabulate_records(const std::vector<OrderedJson>& records) {
  TextRows rows(1);
  for (const OrderedJson& record : records) {
    std::vector<std::string>& cells = rows.emplace_back();
    const OrderedJson flat = record.flatten();
    for (const auto& [key, value] : flat.items()) {
      if (rows.size() == 2) rows[0].push_back(OrderedJson::json_pointer(key).back());
      cells.push_back(value.is_string() ? value.get<std::string>() : dump_json(value));
    }
  }
  return rows;
}

}  // namespace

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
      text += is_formula(cell) ? "\"'" : "\"";
      for (const char letter : cell) text.append(letter == '"' ? 2 : 1, letter);
      text += &cell == &row.back() ? "\"\r\n" : "\",";
    }
  }
  return text;
}

void write_records(const fs::path& path, const std::vector<OrderedJson>& records) {
  if (ascii_lower(path.extension().string()) != ".jsonl")
    return write_file(path, format_csv(tabulate_records(records)));
  std::string lines;
  for (const OrderedJson& record : records) lines += dump_json(record) + "\n";
  write_file(path, lines);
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
