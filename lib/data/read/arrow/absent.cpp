#include "base/error.h"
#include "data/read/readers.h"

namespace finetune {

void read_arrow_rows(std::string_view /*bytes*/, ArrowFormat /*format*/, const std::string& file, int64_t /*limit*/,
                     Table& /*table*/, const std::function<void()>& /*after_batch*/) {
  throw InputError(
      "{}: this build cannot read Parquet or Arrow. Build with scripts/finetune, which installs Apache "
      "Arrow, or export the rows as JSON Lines.",
      file);
}

}  // namespace finetune
