#include "base/progress.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/strings.h"

namespace finetune {

ProgressBar::ProgressBar(std::string label, int64_t total, int64_t done)
    : label_(std::move(label)), total_(std::max<int64_t>(total, 1)), done_at_start_(done) {}

ProgressBar::~ProgressBar() {
  if (log::interactive()) log::set_status_line("");
}

void ProgressBar::update(int64_t done, std::string_view detail) {
  const bool finished = done >= total_;
  if (!finished && since_shown_.seconds() < (log::interactive() ? 0.1 : 5.0)) return;
  since_shown_.restart();

  const double elapsed = since_start_.seconds();
  const double pace = elapsed / static_cast<double>(std::max<int64_t>(done - done_at_start_, 1));
  const std::string time = finished ? "in " + format_duration(elapsed)
                                    : format_duration(pace * static_cast<double>(total_ - done)) + " left";
  const int64_t percent = std::clamp<int64_t>(100 * done / total_, 0, 100);
  const std::string state = fmt::format("{:3}%  {}{}{}", percent, detail, detail.empty() ? "" : "  ", time);
  if (log::interactive() && !finished) {
    log::set_status_line(fmt::format("{} [{:<10}] {}", label_, std::string(percent / 10, '#'), state));
    return;
  }
  if (log::interactive()) log::set_status_line("");
  log::info("{} {}", label_, state);
}

}  // namespace finetune
