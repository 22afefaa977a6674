#include "data/split/keys.h"

#include <openssl/evp.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>

#include "base/error.h"
#include "text/prompt_template.h"

namespace finetune {
namespace {

class TimeText {
 public:
  explicit TimeText(std::string_view text) : rest_(text) {}

  bool take(std::string_view letters) {
    if (rest_.empty() || letters.find(rest_[0]) == std::string_view::npos) return false;
    rest_.remove_prefix(1);
    return true;
  }

  int number(size_t fewest_digits, size_t most_digits, int largest) {
    const std::string_view digits = rest_.substr(0, std::min(most_digits, rest_.find_first_not_of("0123456789")));
    int value = 0;
    std::from_chars(digits.begin(), digits.end(), value);
    rest_.remove_prefix(digits.size());
    good_ = good_ && digits.size() >= fewest_digits && value <= largest;
    return value;
  }

  double time_of_day() {
    double seconds = 3600 * number(1, 2, 23);
    if (take(":")) seconds += 60 * number(2, 2, 59);
    if (take(":")) seconds += number(2, 2, 60);
    if (!take(".,")) return seconds;
    const size_t before = rest_.size();
    const int fraction = number(1, 9, INT32_MAX);
    return seconds + fraction / std::pow(10, before - rest_.size());
  }

  int zone_offset() {
    take(" ");
    if (rest_ == "Z" || rest_ == "UTC") rest_ = {};
    const int sign = take("+") ? 1 : take("-") ? -1 : 0;
    if (sign == 0) return 0;
    const int hours = number(2, 2, 23);
    take(":");
    return sign * (3600 * hours + 60 * number(0, 2, 59));
  }

  bool read_well() const { return good_ && rest_.empty(); }

 private:
  std::string_view rest_;
  bool good_ = true;
};

}  // namespace

uint32_t split_hash(const Cell& cell) {
  std::string value(cell.missing() ? "NaN" : cell.text);
  if (cell.kind == Cell::Kind::Text) value = '"' + escape_as_ascii_json(value) + '"';
  const std::string json = "{\"value\": " + value + "}";
  std::array<uint8_t, 16> digest{};
  if (EVP_Digest(json.data(), json.size(), digest.data(), nullptr, EVP_md5(), nullptr) != 1) {
    throw MachineError("The hash split needs MD5, which this system's OpenSSL forbids. Choose another split.");
  }
  std::array<uint8_t, 25> base64{};
  const int size = EVP_EncodeBlock(base64.data(), digest.data(), digest.size());
  std::ranges::replace_if(
      base64, [](uint8_t letter) { return letter == '+' || letter == '/'; }, '_');
  return crc32(0, base64.data(), size);
}

std::optional<double> read_number(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() && std::isfinite(number) ? std::optional(number) : std::nullopt;
}

std::optional<double> read_time(std::string_view text) {
  namespace chrono = std::chrono;
  TimeText time(text);
  const chrono::year year(time.number(4, 4, 9999));
  const chrono::month month(time.take("-/.") ? time.number(1, 2, 12) : 0);
  const chrono::day day(time.take("-/.") ? time.number(1, 2, 31) : 1);
  double seconds = time.take("T ") ? time.time_of_day() : 0;
  seconds -= time.zone_offset();
  const chrono::year_month_day date(year, month, day);
  if (!time.read_well() || !date.ok()) return std::nullopt;
  return 86400 * static_cast<double>(chrono::sys_days(date).time_since_epoch().count()) + seconds;
}

}  // namespace finetune
