#pragma once

#include <string>
#include <string_view>

#include "data/notices.h"

namespace finetune {

// A text file's content as UTF-8. Where every line ends in CRLF, or every line in CR, they end in LF.
std::string decode_text(std::string bytes, std::string_view file, Notices& notices);

std::string lower_case(std::string_view text);

}  // namespace finetune
