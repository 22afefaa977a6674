#include <cmath>
#include <set>

#include "base/regex.h"
#include "base/strings.h"
#include "report/report.h"

namespace finetune {
namespace {

bool is_formula(const std::string& cell) {
  static const Regex kNumber(R"( *[-+]([0-9][0-9,]*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?%?\s*)");
  if (cell.find_first_of("\t\r") == 0) return true;
  constexpr size_t kLongestNumber = 400;
  return trim(cell).find_first_of("=+-@") == 0 && (cell.size() > kLongestNumber || !kNumber.matches_whole(cell));
}

TextRows tabulate_records(const std::vector<OrderedJson>& records) {
  TextRows rows(1);
  std::set<std::string> known;
  for (const OrderedJson& record : records) {
    for (const auto& entry : record.items())
      if (known.insert(entry.key()).second) rows[0].push_back(entry.key());
  }
  for (const OrderedJson& record : records) {
    rows.emplace_back();
    for (const std::string& key : rows[0])
      rows.back().push_back(record.value(key, OrderedJson()).is_null() ? "" : json_as_text(record[key]));
  }
  return rows;
}

using Points = std::vector<std::pair<double, double>>;

constexpr double kLeft = 62;
constexpr double kRight = 464;
constexpr double kTop = 34;
constexpr double kBottom = 226;
constexpr size_t kMostPoints = 400;
constexpr size_t kMostDots = 40;
constexpr size_t kLegendColumns = 4;
constexpr std::array kColours = {"#3b82c4", "#e07b2a", "#2f9e6e", "#c8507a",
                                 "#8a68c9", "#a88a1e", "#38a3b5", "#888888"};

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    const bool markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    escaped += markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

// A range widened to round ticks, and where it lies in the picture.
struct Axis {
  Axis(double least, double most, double from, double to) : from(from), to(to) {
    const double span = most > least ? most - least : std::max(std::abs(most), 1e-9);
    const double unit = std::pow(10, std::floor(std::log10(span / 5)));
    step = unit * (span / unit > 25 ? 10 : span / unit > 12 ? 5 : 2);
    low = std::floor(least / step) * step;
    ticks = std::max(static_cast<int>(std::ceil(((most - low) / step) - 1e-9)), 1);
  }

  double tick(int index) const { return low + (index * step); }
  double operator()(double value) const { return from + ((to - from) * (value - low) / (ticks * step)); }

  double from;
  double to;
  double low;
  double step;
  int ticks;
};

// Averages consecutive points of a long series, down to kMostPoints.
Points thinned(const Points& points) {
  const size_t run = (points.size() + kMostPoints - 1) / kMostPoints;
  Points means;
  for (size_t first = 0; first < points.size(); first += run) {
    const size_t count = std::min(run, points.size() - first);
    auto& [x, y] = means.emplace_back();
    for (size_t i = first; i < first + count; ++i) {
      x += points[i].first / static_cast<double>(count);
      y += points[i].second / static_cast<double>(count);
    }
  }
  return means;
}

std::string text_at(double x, double y, const char* anchor, const std::string& text, const std::string& extra = "") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" {}>{}</text>)", x, y, anchor, extra,
                     escape_html(text));
}

std::string draw_axes(const Axis& x, const Axis& y) {
  std::string svg;
  for (int i = 0; i <= x.ticks; ++i) svg += text_at(x(x.tick(i)), kBottom + 16, "middle", show(x.tick(i)));
  for (int i = 0; i <= y.ticks; ++i) {
    svg += fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/>)", kLeft, y(y.tick(i)), kRight);
    svg += text_at(kLeft - 6, y(y.tick(i)) + 4, "end", show(y.tick(i)));
  }
  return svg;
}

std::string draw_points(const Points& points, const Axis& x, const Axis& y, double bar_width, const char* colour) {
  std::string marks;
  std::string line;
  for (const auto& [across, up] : points) {
    if (bar_width > 0) {
      marks += fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"/>)", x(across), y(up),
                           0.9 * (x(bar_width) - x(0)), kBottom - y(up));
      continue;
    }
    line += fmt::format("{:.1f},{:.1f} ", x(across), y(up));
    if (points.size() <= kMostDots)
      marks += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"/>)", x(across), y(up));
  }
  return fmt::format(R"(<g fill="{0}">{1}<polyline fill="none" stroke="{0}" stroke-width="1.5" points="{2}"/></g>)",
                     colour, marks, line);
}

constexpr const char* kStart = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8883; --soft: #7d7d7d }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h1 + p { margin-top: .2rem; color: var(--soft); overflow-wrap: anywhere }
h2 { margin-top: 2rem; font-size: 1.15rem }
dl { display: flex; flex-wrap: wrap; gap: 1rem 2.5rem } dt { color: var(--soft) } dd { margin: 0; font-size: 1.4rem }
.charts { display: grid; gap: 1rem; align-items: start; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)) }
svg text { fill: var(--soft); font-size: 11px } svg .title { fill: currentColor; font-size: 13px; font-weight: 600 }
.grid { stroke: var(--faint) } .wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: .35rem .6rem; text-align: left; vertical-align: top; border-bottom: 1px solid var(--faint) }
td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 3rem } .numbers td { white-space: pre }
h3 { margin-top: 1.5rem; font-size: 1rem } .row { margin: .6rem 0; padding: .5rem .8rem; border: 1px solid var(--faint); border-radius: 6px }
.row p { margin: 0 0 .2rem; overflow-wrap: anywhere } .row p span, .row th { color: var(--soft); font-weight: 400 }
.row th, .row td { padding: .1rem .8rem .1rem 0; border: 0 } .row th { width: 4.5rem } .row td, .numbers td { font: 13px/1.5 ui-monospace, monospace }
.row td div { max-height: 4.5em; overflow: auto; display: flex; flex-direction: column-reverse }
del, ins { text-decoration: underline; border-radius: 2px } del { background: #2f9e6e44 } ins { background: #e0445544 }
img { display: block; max-width: 16rem; margin: .2rem 0 .4rem; border: 1px solid var(--faint) }
pre { padding: 1rem; background: #8881; overflow: auto; max-height: 30rem }
</style>
)";

std::string pictures_of(const Json& entry) {
  std::string html;
  const Json thumbnails = entry.value("thumbnails", Json());
  for (size_t i = 0; i < thumbnails.size(); ++i) {
    html += fmt::format(R"(<img src="data:image/jpeg;base64,{0}" alt="{1}" title="{1}">)",
                        escape_html(show(thumbnails[i])), escape_html(show(entry.at("images").at(i))));
  }
  return html;
}

std::string element(const char* name, std::string_view text) {
  return fmt::format("<{0}>{1}</{0}>\n", name, escape_html(text));
}

// Returns an SVG element.
std::string draw(const Chart& chart) {
  std::vector<Points> lines;
  double right = 0;
  double least = chart.from_zero ? 0 : INFINITY;
  double most = -INFINITY;
  for (const Series& series : chart.series) {
    for (const auto& [across, up] : lines.emplace_back(thinned(series.points))) {
      right = std::max(right, across + chart.bar_width);
      least = std::min(least, up);
      most = std::max(most, up);
    }
  }
  const Axis x(0, std::max(right, 5.0), kLeft, kRight);
  const Axis y(least, most, kBottom, kTop);
  std::string svg = text_at(8, 16, "start", chart.title, R"(class="title")") + draw_axes(x, y) +
                    text_at((kLeft + kRight) / 2, kBottom + 32, "middle", chart.x_label);
  double bottom = kBottom + 32;
  for (size_t i = 0; i < lines.size(); ++i) {
    const char* colour = kColours.at(i % kColours.size());
    svg += draw_points(lines[i], x, y, chart.bar_width, colour);
    if (lines.size() == 1) continue;
    bottom += i % kLegendColumns == 0 ? 16 : 0;
    svg += text_at(kLeft + (100 * static_cast<double>(i % kLegendColumns)), bottom, "start",
                   "● " + chart.series[i].name, fmt::format(R"(style="fill:{}")", colour));
  }
  return fmt::format(R"(<svg viewBox="0 0 480 {}" role="img" aria-label="{}">{}</svg>)", bottom + 8,
                     escape_html(chart.title), svg);
}

}  // namespace

std::string show(const Json& value) {
  if (value.is_null()) return "-";
  if (!value.is_number_float()) return json_as_text(value);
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

bool names_json_lines(const fs::path& path) { return ascii_lower(path.extension().string()) == ".jsonl"; }

void write_records(const fs::path& path, const std::vector<OrderedJson>& records) {
  if (!names_json_lines(path)) return write_file(path, format_csv(tabulate_records(records)));
  std::string lines;
  for (const OrderedJson& record : records) lines += dump_json(record) + "\n";
  write_file(path, lines);
}

Page::Page(const std::string& title, const std::string& subtitle)
    : html_(kStart + element("title", title) + element("h1", title) + element("p", subtitle)) {}

void Page::heading(const std::string& text) { html_ += element("h2", text); }

void Page::subheading(const std::string& text) { html_ += element("h3", text); }

void Page::paragraph(const std::string& text) { html_ += element("p", text); }

void Page::figures(const std::vector<std::pair<std::string, std::string>>& labelled) {
  html_ += "<dl>";
  for (const auto& [label, value] : labelled) html_ += "<div>" + element("dt", label) + element("dd", value) + "</div>";
  html_ += "</dl>\n";
}

void Page::charts(const std::vector<Chart>& charts) {
  html_ += R"(<div class="charts">)";
  for (Chart chart : charts) {
    std::erase_if(chart.series, [](const Series& series) { return series.points.empty(); });
    if (!chart.series.empty()) html_ += draw(chart) + "\n";
  }
  html_ += "</div>\n";
}

void Page::table(const TextRows& rows, const std::vector<std::string>& links, const Json& entries) {
  html_ += R"(<div class="wide"><table>)";
  for (size_t row = 0; row < rows.size(); ++row) {
    html_ += "<tr>";
    for (size_t column = 0; column < rows[row].size(); ++column) {
      const std::string& cell = rows[row][column];
      if (row > 0 && column == 0 && !links.empty() && !links[row - 1].empty()) {
        html_ += fmt::format(R"(<td><a href="./{}">{}</a></td>)", escape_html(links[row - 1]), escape_html(cell));
      } else if (row > 0 && column == 0 && !entries.empty()) {
        html_ += fmt::format("<td>{}{}</td>\n", pictures_of(entries[row - 1]), escape_html(cell));
      } else {
        html_ += element(row == 0 ? "th" : "td", cell);
      }
    }
    html_ += "</tr>\n";
  }
  html_ += "</table></div>\n";
}

void Page::number_table(const TextRows& rows) {
  html_ += R"(<div class="numbers">)";
  table(rows);
  html_ += "</div>\n";
}

void Page::heat_map(const std::string& corner, const Json& counts) {
  html_ += R"(<div class="wide"><table style="width:auto"><tr>)" + element("th", corner);
  for (const auto& column : counts.items()) html_ += element("th", column.key());
  for (const auto& [row, cells] : counts.items()) {
    double total = 0;
    for (const double count : cells) total += count;
    html_ += "</tr>\n<tr>" + element("th", row);
    for (const auto& column : counts.items()) {
      const auto count = cells.value(column.key(), int64_t{0});
      html_ += fmt::format(R"html(<td style="text-align:right;background:rgb(59 130 196 / {:.0f}%)">{}</td>)html",
                           70 * static_cast<double>(count) / std::max(total, 1.0), count);
    }
  }
  html_ += "</tr></table></div>\n";
}

void Page::difference(const std::string& place, const std::string& faults, const std::string& prompt,
                      const Difference& texts, const Json& entry) {
  const auto marked = [](const std::vector<Passage>& passages, const char* mark) {
    std::string html;
    for (const auto& [text, differs] : passages)
      html += differs ? fmt::format("<{0}>{1}</{0}>", mark, escape_html(text)) : escape_html(text);
    return html;
  };
  html_ += fmt::format(
      "<div class=\"row\"><p><b>{}</b> <span>{}</span></p>{}<table><tr><th>prompt</th><td><div>{}</div></td></tr>\n"
      "<tr><th>expected</th><td>{}</td></tr>\n<tr><th>response</th><td>{}</td></tr></table></div>\n",
      escape_html(place), escape_html(faults), pictures_of(entry), escape_html(prompt), marked(texts.expected, "del"),
      marked(texts.response, "ins"));
}

void Page::code(const std::string& text) { html_ += element("pre", text); }

void Page::save(const fs::path& path) const { write_file(path, html_ + "</html>\n"); }

}  // namespace finetune
