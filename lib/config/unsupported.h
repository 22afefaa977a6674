#pragma once

#include <string>
#include <vector>

namespace finetune {

// A key of Ludwig's that is not a setting here.
struct UnsupportedKey {
  std::string key;  // a final * stands for any ending of the last name
  // The values, besides null, that leave the result as it is and so earn a note: words with | between, or * for all.
  std::string harmless;
  std::string reason;  // why any other value is an error, or else what the note says
};

const std::vector<UnsupportedKey>& unsupported_keys();

}  // namespace finetune
