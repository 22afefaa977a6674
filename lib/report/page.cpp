#include "report/page.h"

#include <fmt/format.h>

namespace finetune {
namespace {

constexpr const char* kStart = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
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
td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 3rem }
pre { padding: 1rem; background: #8881; overflow: auto; max-height: 30rem }
</style>
)";

std::string element(const char* name, std::string_view text) {
  return fmt::format("<{0}>{1}</{0}>\n", name, escape_html(text));
}

}  // namespace

Page::Page(const std::string& title, const std::string& subtitle)
    : html_(kStart + element("title", title) + element("h1", title) + element("p", subtitle)) {}

void Page::heading(const std::string& text) { html_ += element("h2", text); }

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

void Page::table(const TextRows& rows, const std::vector<std::string>& links) {
  html_ += R"(<div class="wide"><table>)";
  for (size_t row = 0; row < rows.size(); ++row) {
    html_ += "<tr>";
    for (size_t column = 0; column < rows[row].size(); ++column) {
      const std::string& cell = rows[row][column];
      if (row > 0 && column == 0 && !links.empty() && !links[row - 1].empty()) {
        html_ += fmt::format(R"(<td><a href="./{}">{}</a></td>)", escape_html(links[row - 1]), escape_html(cell));
      } else {
        html_ += element(row == 0 ? "th" : "td", cell);
      }
    }
    html_ += "</tr>\n";
  }
  html_ += "</table></div>\n";
}

void Page::code(const std::string& text) { html_ += element("pre", text); }

void Page::save(const fs::path& path) const { write_file(path, html_ + "</html>\n"); }

}  // namespace finetune
