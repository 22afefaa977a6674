#pragma once

#include <string>
#include <vector>

#include "report/table.h"

namespace finetune {

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;
};

struct Chart {
  std::string title;
  std::string x_label;
  std::vector<Series> series;
  bool from_zero = true;
  double bar_width = 0;  // above 0, each point is the left corner of a bar
};

// An SVG element.
std::string draw(const Chart& chart);

// One self-contained HTML file, with no script. All that it is given is text, and is escaped.
class Page {
 public:
  Page(const std::string& title, const std::string& subtitle);

  void heading(const std::string& text);
  void figures(const std::vector<std::pair<std::string, std::string>>& labelled);
  // Those without points are left out.
  void charts(const std::vector<Chart>& charts);
  // `links` are relative addresses for the first cells of the rows below the header.
  void table(const TextRows& rows, const std::vector<std::string>& links = {});
  // Counts by row and then by column, each shaded by its share of its row. The columns are named as the rows are, and
  // a count that is left out is 0.
  void heat_map(const std::string& corner, const Json& counts);
  void code(const std::string& text);
  void save(const fs::path& path) const;

 private:
  std::string html_;
};

}  // namespace finetune
