#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace finetune {

std::string to_base64(std::string_view bytes);
// White space is skipped. No value if the text is not Base64.
std::optional<std::string> from_base64(std::string_view text);

}  // namespace finetune
