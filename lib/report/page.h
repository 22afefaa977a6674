#pragma once

#include "report/chart.h"
#include "report/table.h"

namespace finetune {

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
  void code(const std::string& text);
  void save(const fs::path& path) const;

 private:
  std::string html_;
};

}  // namespace finetune
