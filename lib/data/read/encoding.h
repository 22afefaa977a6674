#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace finetune {

// A text file's content as UTF-8. Where every line ends in CRLF, or every line in CR, they end in LF.
std::string decode_text(std::string bytes, std::string_view file, const std::optional<std::string>& encoding);

std::string lower_case(std::string_view text);

}  // namespace finetune
