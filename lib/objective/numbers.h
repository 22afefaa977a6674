#pragma once

#include <optional>
#include <string_view>

namespace finetune {

// The last number in a text, as people and LaTeX write it: -1,234.5, 1e-3, 3/4, 1 1/2, ½ or \frac{3}{4}.
// NaN if the number is only part of an expression, such as an exponent or a root, which is not evaluated.
std::optional<double> last_number(std::string_view text);

}  // namespace finetune
