#pragma once

#include <string>
#include <vector>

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

}  // namespace finetune
