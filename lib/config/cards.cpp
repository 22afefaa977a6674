#include "config/cards.h"

#include <array>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {
namespace {

struct KnownCard {
  const char* name;
  int compute_capability;
  int64_t mebibytes;
};

constexpr auto kKnownCards = std::to_array<KnownCard>({
    {"T4", 75, 15360},        {"L4", 89, 23034},       {"A10", 86, 23028},       {"A10G", 86, 23028},
    {"A40", 86, 46068},       {"L40", 89, 46068},      {"L40S", 89, 46068},      {"A100-40GB", 80, 40960},
    {"A100-80GB", 80, 81920}, {"H100", 90, 81559},     {"H200", 90, 143771},     {"B200", 100, 183359},
    {"RTX-A6000", 86, 49140}, {"RTX-3060", 86, 12288}, {"RTX-3090", 86, 24576},  {"RTX-4070", 89, 12282},
    {"RTX-4080", 89, 16376},  {"RTX-4090", 89, 24564}, {"RTX-5080", 120, 16303}, {"RTX-5090", 120, 32607},
});

// Without the words and marks that people add or leave out.
std::string card_key(const std::string& name) {
  std::string key = ascii_lower(name);
  std::erase_if(key, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  for (const std::string_view word : {"nvidia", "geforce", "tesla", "rtx"}) {
    if (key.starts_with(word)) key.erase(0, word.size());
  }
  return key;
}

}  // namespace

Card find_card(const std::string& name) {
  std::vector<std::string> names;
  for (const KnownCard& card : kKnownCards) {
    if (card_key(card.name) == card_key(name)) return {card.name, card.compute_capability, card.mebibytes << 20};
    names.emplace_back(card.name);
  }
  throw ConfigError(
      "`{}` is not a card that we know. Choose from {}; for another size, add --gpu_memory_limit to a larger one.",
      name, join(names));
}

}  // namespace finetune
