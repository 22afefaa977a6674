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

std::optional<std::string> find_token(const fs::path& home) {
  if (switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return std::nullopt;
  std::string token(trim(first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}).value_or("")));
  const fs::path file = path_setting({"HF_TOKEN_PATH"}, home / "token");
  std::error_code ignored;
  if (token.empty() && fs::is_regular_file(file, ignored)) token = trim(read_file(file));
  if (token.empty()) return std::nullopt;
  if (!std::ranges::all_of(token, [](char letter) { return letter > ' ' && letter <= '~'; })) {
    throw ConfigError("The Hugging Face token, from HF_TOKEN or {}, has a space or an odd character. Copy it again.",
                      file.string());
  }
  return token;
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

fs::path expand_home(const std::string& path) {
  const auto home = environment("HOME");
  return home && (path == "~" || path.starts_with("~/")) ? *home + path.substr(1) : path;
}

Settings Settings::from_environment() {
  Settings settings;
  settings.endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  const fs::path caches = path_setting({"XDG_CACHE_HOME"}, expand_home("~/.cache"));
  const fs::path home = path_setting({"HF_HOME"}, caches / "huggingface");
  settings.cache = fs::absolute(path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"));
  settings.token = find_token(home);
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
