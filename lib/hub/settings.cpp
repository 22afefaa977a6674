#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <ctime>
#include <thread>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "hub/repository.h"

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

// Replaces $NAME and ${NAME}, except for variables that are not set.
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

// Whether the text is one word of ASCII, and so safe in a header.
bool is_token(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char letter) { return letter > ' ' && letter <= '~'; });
}

std::optional<std::string> checked_token(std::string_view text, const std::string& source) {
  const std::string_view token = trim(text);
  if (token.empty()) return std::nullopt;
  if (is_token(token)) return std::string(token);
  throw ConfigError("The Hugging Face token, from {}, has a space or an odd character. Copy the token again.", source);
}

// Nothing if the file is absent or empty.
std::optional<std::string> read_token(const fs::path& file) {
  return is_file(file) ? checked_token(read_file(file, 1, "a token"), file.string()) : std::nullopt;
}

void find_token(const fs::path& home, Settings& settings) {
  if (switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return;
  settings.server.token = checked_token(first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}).value_or(""), "HF_TOKEN");
  if (settings.server.token) return;
  const fs::path file = path_setting({"HF_TOKEN_PATH"}, home / "token");
  settings.server.token = read_token(file);
  if (settings.server.token) settings.token_file = file;
}

long seconds_setting(const char* name) {
  constexpr double kLongest = 24 * 3600;  // libcurl refuses what overflows its milliseconds
  const std::string text = environment(name).value_or("10");
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(seconds > 0)) throw ConfigError("{} is '{}'. Set it to a number of seconds.", name, text);
  return std::lround(std::ceil(std::min(seconds, kLongest)));
}

// As in huggingface_hub.
constexpr int64_t kRefreshMarginSeconds = int64_t{24} * 3600;
constexpr int kSecondsBetweenTries = 300;
constexpr int kLockWaitSeconds = 30;
constexpr const char* kClientVariable = "HF_DEVICE_CODE_OAUTH_CLIENT_ID";
constexpr const char* kPublicClient = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";

// The file `stored_tokens` of `hf auth login` is INI, with a section for each login.
using Login = std::map<std::string, std::string>;  // hf_token and, for OAuth, refresh_token and expires_at
using Logins = std::map<std::string, Login>;       // by the line that opens the section

Logins read_logins(const fs::path& file) {
  Logins logins;
  if (!is_file(file)) return logins;
  Login* login = nullptr;
  for (const std::string& whole : split(read_file(file, 1, "a list of tokens"), '\n')) {
    const std::string_view line = trim(whole);
    const size_t sign = line.find_first_of("=:");
    if (line.starts_with('[')) {
      login = &logins[std::string(line)];
    } else if (login != nullptr && sign != std::string_view::npos && line.find_first_of("#;") != 0) {
      (*login)[ascii_lower(trim(line.substr(0, sign)))] = trim(line.substr(sign + 1));
    }
  }
  return logins;
}

std::string format_logins(const Logins& logins) {
  std::string text;
  for (const auto& [name, login] : logins) {
    text += name + "\n";
    for (const auto& [key, value] : login) text += fmt::format("{} = {}\n", key, value);
    text += "\n";
  }
  return text;
}

// A refresh token may work only once, so processes take turns to refresh. Nothing if the lock cannot be had.
std::optional<FileLock> lock_logins(const fs::path& file) try {
  for (int tenths = 0; tenths < 10 * kLockWaitSeconds; ++tenths) {
    if (auto lock = FileLock::try_acquire(file.string() + ".lock")) return lock;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return std::nullopt;
} catch (const MachineError&) {
  return std::nullopt;
}

// Replaces a file by a copy that only its owner can read. The constructor proves that the file can be written, before
// the refresh token is spent.
class SecretFile {
 public:
  explicit SecretFile(const fs::path& path) : staged_(fs::canonical(path)) {
    if (!Descriptor(open(staged_.path().c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)))
      throw MachineError("{} cannot be written", path.string());
  }

  void write(std::string_view content) {
    AppendedFile file(staged_.path());
    file.append(content);
    file.sync();
    staged_.commit();
  }

 private:
  Staged staged_;
};

// A login does not record its hub. The usual client is huggingface.co's, so any other endpoint is taken for a mirror,
// which gets the access token but must not get the longer-lived refresh token.
std::string client_of(const Settings& settings) {
  if (const auto client = environment(kClientVariable)) return *client;
  if (settings.server.url == kPublicEndpoint) return kPublicClient;
  throw MachineError("the refresh token is not sent to the mirror in HF_ENDPOINT");
}

// No message quotes the hub's answer, which may hold a token.
void refresh(Settings settings, Login& login) {
  const std::string form = fmt::format("grant_type=refresh_token&refresh_token={}&client_id={}",
                                       http::url_encode(login["refresh_token"]), http::url_encode(client_of(settings)));
  const std::string host = settings.host();
  settings.server.token.reset();
  const std::string url = settings.server.url + "/oauth/token";
  http::Client client(settings.server);
  const http::Response response = client.send(
      {.method = "POST", .url = url, .body = form, .stall_seconds = settings.stall_seconds, .most_bytes = kMiB});
  if (!response.succeeded()) throw MachineError("{} answered HTTP {}", host, response.status);
  Json answer = Json::parse(response.body, nullptr, /*allow_exceptions=*/false);
  const auto has_token = [&](const char* key) {
    return answer.contains(key) && answer[key].is_string() && is_token(answer[key].get<std::string>());
  };
  if (!has_token("access_token")) throw MachineError("{} gave no token", host);
  login["hf_token"] = answer["access_token"];
  if (has_token("refresh_token")) login["refresh_token"] = answer["refresh_token"];
  login.erase("expires_at");
  if (answer["expires_in"].is_number_unsigned())
    login["expires_at"] = std::to_string(std::time(nullptr) + answer["expires_in"].get<uint32_t>());
}

// Null unless the token is that of a login that can be refreshed.
Login* find_oauth_login(Logins& logins, const std::optional<std::string>& token) {
  for (auto& [name, login] : logins) {
    if (!login.contains("hf_token") || login["hf_token"] != token.value_or("")) continue;
    return login.contains("refresh_token") && login.contains("expires_at") ? &login : nullptr;
  }
  return nullptr;
}

}  // namespace

fs::path expand_home(const std::string& path) {
  const auto home = environment("HOME");
  return home && (path == "~" || path.starts_with("~/")) ? *home + path.substr(1) : path;
}

std::string Settings::host() const {
  if (const auto url = http::parse_url(server.url)) return url->host;
  throw ConfigError("HF_ENDPOINT is not a URL. Set it to one like https://huggingface.co, or unset it.");
}

Settings Settings::from_environment() {
  Settings settings;
  settings.server.url = environment("HF_ENDPOINT").value_or(kPublicEndpoint);
  while (settings.server.url.ends_with('/')) settings.server.url.pop_back();
  const fs::path caches = path_setting({"XDG_CACHE_HOME"}, expand_home("~/.cache"));
  const fs::path home = path_setting({"HF_HOME"}, caches / "huggingface");
  settings.cache = fs::absolute(path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"));
  find_token(home, settings);
  settings.server.certificates = first_set({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"});
  settings.server.proxy_certificates = settings.server.certificates;
  settings.server.certificate_folder = environment("SSL_CERT_DIR");
  for (const char* name : {"TRANSFORMERS_OFFLINE", "HF_HUB_OFFLINE"}) {
    if (switched_on(name)) settings.offline = name;
  }
  settings.lookup_seconds = seconds_setting("HF_HUB_ETAG_TIMEOUT");
  settings.stall_seconds = seconds_setting("HF_HUB_DOWNLOAD_TIMEOUT");
  return settings;
}

Settings with_fresh_login(Settings settings) {
  if (!settings.token_file) return settings;
  const fs::path token_file = *settings.token_file;
  const fs::path logins_file = token_file.parent_path() / "stored_tokens";
  const auto is_oauth = [](const auto& named) { return named.second.contains("refresh_token"); };
  if (std::ranges::none_of(read_logins(logins_file), is_oauth)) return settings;

  // Both files are read under the lock, since another process, such as another rank, may be replacing them.
  const std::optional<FileLock> lock = lock_logins(logins_file);
  settings.server.token = read_token(token_file);
  Logins logins = read_logins(logins_file);
  Login* login = find_oauth_login(logins, settings.server.token);
  if (login == nullptr) return settings;
  const int64_t expires_at = std::strtoll(login->at("expires_at").c_str(), nullptr, 10);
  if (expires_at > std::time(nullptr) + kRefreshMarginSeconds) return settings;
  settings.token_expired = expires_at <= std::time(nullptr);
  static std::atomic<std::time_t> next_try = 0;  // a run fetches several repositories
  if (std::time(nullptr) < next_try) return settings;
  next_try = std::time(nullptr) + kSecondsBetweenTries;

  try {
    if (!lock) throw MachineError("{}.lock cannot be taken", logins_file.string());
    SecretFile new_logins(logins_file);
    SecretFile new_token(token_file);
    refresh(settings, *login);
    new_logins.write(format_logins(logins));
    // Meanwhile the user may have switched to another login.
    if (read_token(token_file) == settings.server.token) new_token.write(login->at("hf_token"));
    settings.server.token = login->at("hf_token");
    settings.token_expired = false;
  } catch (const std::runtime_error& error) {
    log::warning("the Hugging Face login in {} {}, and is not refreshed: {}. Run `hf auth login --force`.",
                 token_file.string(), settings.token_expired ? "has expired" : "expires within a day", error.what());
  }
  return settings;
}

}  // namespace finetune::hub
