#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// The two ways in which a vocabulary spells raw bytes.
namespace finetune::tokenizers {

// Byte-level vocabularies write every byte as one visible character: a space is "Ġ".
void append_byte_level(std::string& spelled, std::string_view bytes);
// Nothing if some character stands for no byte.
std::optional<std::string> read_byte_level(std::string_view spelled);

// The others fall back on tokens such as "<0x0A>" for the characters that they lack.
std::string fallback_token(uint8_t byte);
std::optional<char> read_fallback_token(std::string_view token);

}  // namespace finetune::tokenizers
