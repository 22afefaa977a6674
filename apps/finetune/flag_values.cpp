#include "flag_values.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "config/kinds.h"

namespace finetune {
namespace {

template <typename T>
T read(const Kind<T>& kind, const std::string& text) {
  const std::optional<T> value = kind.read(Node::scalar(text));
  if (!value) throw ConfigError("must be {}, not `{}`.", kind.description, text);
  return *value;
}

std::optional<double> read_amount(const std::string& text) {
  return kinds::number(kinds::from(0)).read(Node::scalar(text));
}

std::optional<double> read_clock(const std::vector<std::string>& parts) {
  double seconds = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto amount = read_amount(parts[i]);
    if (!amount || i > 2 || (i > 0 && *amount >= 60)) return std::nullopt;
    seconds = seconds * 60 + *amount;
  }
  return seconds;
}

}  // namespace

int parse_count(const std::string& text, int lowest, int highest) {
  return static_cast<int>(read(kinds::integer(lowest, highest), text));
}

std::optional<int> parse_count_or(const std::string& text, const std::string& word, int highest) {
  return read(kinds::optional(kinds::integer(1, highest), word), text);
}

double parse_duration(const std::string& text) {
  constexpr double kLongest = 1e9;  // some 30 years, which clocks that count nanoseconds still hold
  const std::map<char, double> units = {{'s', 1}, {'m', 60}, {'h', 3600}, {'d', 86400}};
  const bool has_unit = !text.empty() && units.contains(text.back());
  const auto amount = has_unit ? read_amount(text.substr(0, text.size() - 1)) : read_clock(split(text, ':'));
  if (!amount || *amount == 0) {
    throw ConfigError("must be a time above 0, such as 300, 90m, 2h or 1:30:00, not `{}`.", text);
  }
  return std::min(kLongest, *amount * (has_unit ? units.at(text.back()) : 1));
}

DeviceChoice parse_device(const std::string& text) {
  return read(kinds::enumeration<DeviceChoice>({"auto", "cuda|gpu", "cpu"}), text);
}

log::Level parse_log_level(const std::string& text) {
  return read(kinds::choice<log::Level>({{"info", log::Level::Info},
                                         {"debug", log::Level::Info},
                                         {"notset", log::Level::Info},
                                         {"warning", log::Level::Warning},
                                         {"error", log::Level::Error},
                                         {"critical", log::Level::Error}}),
              text);
}

RowChoice::Kind parse_split(const std::string& text) {
  using enum RowChoice::Kind;
  return read(
      kinds::choice<RowChoice::Kind>(
          {{"training", Training}, {"train", Training}, {"validation", Validation}, {"test", Test}, {"full", Full}}),
      text);
}

ExportFormat parse_format(const std::string& text) {
  return read(kinds::enumeration<ExportFormat>({"merged", "nf4", "gguf", "gguf-adapter|gguf_adapter",
                                                "vllm-adapter|vllm_adapter", "text-adapter|text_adapter"}),
              text);
}

StoredType parse_stored_type(const std::string& text) {
  return read(kinds::enumeration<StoredType>({"float32|f32|fp32", "float16|f16|fp16", "bfloat16|bf16", "q8_0"}), text);
}

std::optional<std::string> parse_llama_type(const std::string& text) {
  for (const char* type : {"Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1",
                           "Q5_K_S", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS"}) {
    if (ascii_lower(text) == ascii_lower(type)) return type;
  }
  return std::nullopt;
}

bool parse_is_original(const std::string& text) {
  return read(kinds::enumeration<bool>({"trained", "original"}), text);
}

Override parse_memory_limit(const std::string& text) {
  const std::optional<double> bare = read_amount(text);
  const char* key = bare && *bare <= 1 ? "trainer.memory_fraction" : "trainer.memory_limit";
  constexpr double kMostMiB = 1 << 20;  // a larger number is bytes, as in the config
  const bool in_mib = bare && *bare > 1 && *bare < kMostMiB;
  return {key, Node::scalar(in_mib ? text + "MiB" : text), "--gpu_memory_limit"};
}

}  // namespace finetune
