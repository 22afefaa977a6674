#include "hub/settings.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/strings.h"

namespace finetune::hub {
namespace {

std::optional<std::string> first_set(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (auto value = environment(name)) return value;
  }
  return std::nullopt;
}

bool switched_on(const char* name) {
  const std::string value = ascii_lower(environment(name).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

// Replaces $NAME and ${NAME}, leaving those that are not set.
std::string expand_variables(std::string text) {
  constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  for (size_t at = 0; (at = text.find('$', at)) != std::string::npos;) {
    const size_t braces = text[at + 1] == '{' ? 1 : 0;
    const size_t first = at + 1 + braces;
    const size_t end = std::min(text.find_first_not_of(kLetters, first), text.size());
    const auto value = environment(text.substr(first, end - first).c_str());
    if (value) text.replace(at, end + braces - at, *value);
    at += value ? value->size() : 1;
  }
  return text;
}

fs::path path_setting(std::initializer_list<const char*> names, const fs::path& otherwise) {
  const auto value = first_set(names);
  return value ? fs::path(expand_variables(expand_home(*value))) : otherwise;
}

std::optional<std::string> checked_token(std::string_view text, const std::string& source) {
  const std::string_view token = trim(text);
  if (token.empty()) return std::nullopt;
  if (is_token(token)) return std::string(token);
  throw ConfigError("The Hugging Face token, from {}, has a space or an odd character. Copy it again.", source);
}

void find_token(const fs::path& home, Settings& settings) {
  if (switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return;
  settings.token = checked_token(first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}).value_or(""), "HF_TOKEN");
  if (settings.token) return;
  const fs::path file = path_setting({"HF_TOKEN_PATH"}, home / "token");
  settings.token = read_token(file);
  if (settings.token) settings.token_file = file;
}

long seconds_setting(const char* name) {
  constexpr double kLongest = 24 * 3600;  // libcurl refuses what overflows its milliseconds
  const std::string text = environment(name).value_or("10");
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(seconds > 0)) throw ConfigError("{} is '{}'. Set it to a number of seconds.", name, text);
  return std::lround(std::ceil(std::min(seconds, kLongest)));
}

}  // namespace

bool is_token(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char letter) { return letter > ' ' && letter <= '~'; });
}

std::optional<std::string> read_token(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return std::nullopt;
  return checked_token(read_file(file, 1, "a token"), file.string());
}

fs::path expand_home(const std::string& path) {
  const auto home = environment("HOME");
  return home && (path == "~" || path.starts_with("~/")) ? *home + path.substr(1) : path;
}

Settings Settings::from_environment() {
  Settings settings;
  settings.endpoint = environment("HF_ENDPOINT").value_or(kPublicEndpoint);
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  const fs::path caches = path_setting({"XDG_CACHE_HOME"}, expand_home("~/.cache"));
  const fs::path home = path_setting({"HF_HOME"}, caches / "huggingface");
  settings.cache = fs::absolute(path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"));
  find_token(home, settings);
  settings.certificates = first_set({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"});
  settings.certificate_folder = environment("SSL_CERT_DIR");
  for (const char* name : {"TRANSFORMERS_OFFLINE", "HF_HUB_OFFLINE"}) {
    if (switched_on(name)) settings.offline = name;
  }
  settings.lookup_seconds = seconds_setting("HF_HUB_ETAG_TIMEOUT");
  settings.stall_seconds = seconds_setting("HF_HUB_DOWNLOAD_TIMEOUT");
  return settings;
}

}  // namespace finetune::hub
