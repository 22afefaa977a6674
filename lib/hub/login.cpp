#include "hub/login.h"

#include <fcntl.h>

#include <atomic>
#include <ctime>
#include <thread>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "hub/http.h"
#include "hub/names.h"
#include "hub/stored_logins.h"

namespace finetune::hub {
namespace {

// As in huggingface_hub.
constexpr int64_t kRefreshMarginSeconds = int64_t{24} * 3600;
constexpr int kSecondsBetweenTries = 300;
constexpr int kLockWaitSeconds = 30;
constexpr const char* kClientVariable = "HF_DEVICE_CODE_OAUTH_CLIENT_ID";
constexpr const char* kPublicClient = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";

// A hub may void a refresh token as it is used, so only one process may use it. Nothing if the lock cannot be had.
std::optional<FileLock> lock_logins(const fs::path& file) try {
  for (int tenths = 0; tenths < 10 * kLockWaitSeconds; ++tenths) {
    if (auto lock = FileLock::try_acquire(file.string() + ".lock")) return lock;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return std::nullopt;
} catch (const MachineError&) {
  return std::nullopt;
}

// Replaces a file by one that only its user can read. That it can be written is known from the start.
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
// which must not get a token that outlasts the one that it is sent.
std::string client_of(const Settings& settings) {
  if (const auto client = environment(kClientVariable)) return *client;
  if (settings.endpoint == kPublicEndpoint) return kPublicClient;
  throw MachineError("its refresh token is not sent to the mirror in HF_ENDPOINT");
}

// Nothing of the answer is put in a message, since it may repeat a token.
void refresh(const Settings& settings, StoredLogins::Login& login) {
  const std::string form = fmt::format("grant_type=refresh_token&refresh_token={}&client_id={}",
                                       url_encode(login["refresh_token"]), url_encode(client_of(settings)));
  Http http(settings);
  std::string body;
  const Response response = http.post("/oauth/token", form, [&](const Response&, std::string_view bytes) {
    if (body.append(bytes).size() > kMiB) throw PassingFault("the answer does not end");
  });
  if (!response.succeeded()) throw MachineError("{} answered HTTP {}", http.host(), response.status);
  Json answer = Json::parse(body, nullptr, /*allow_exceptions=*/false);
  const auto has_token = [&](const char* key) {
    return answer.contains(key) && answer[key].is_string() && is_token(answer[key].get<std::string>());
  };
  if (!has_token("access_token")) throw MachineError("{} gave no token", http.host());
  login["hf_token"] = answer["access_token"];
  if (has_token("refresh_token")) login["refresh_token"] = answer["refresh_token"];
  login.erase("expires_at");
  if (answer["expires_in"].is_number_unsigned())
    login["expires_at"] = std::to_string(std::time(nullptr) + answer["expires_in"].get<uint32_t>());
}

// Nothing for a token that is not OAuth's.
std::optional<int64_t> seconds_left(const StoredLogins::Login* login) {
  if (login == nullptr || !login->contains("refresh_token") || !login->contains("expires_at")) return std::nullopt;
  return std::max<int64_t>(std::strtoll(login->at("expires_at").c_str(), nullptr, 10), 0) - std::time(nullptr);
}

}  // namespace

Settings with_fresh_login(Settings settings) {
  if (!settings.token_file) return settings;
  const fs::path token_file = *settings.token_file;
  const fs::path logins_file = token_file.parent_path() / "stored_tokens";
  if (!StoredLogins(logins_file).has_oauth()) return settings;

  // Both files are read under the lock, since another process, such as another rank, may be replacing them.
  const std::optional<FileLock> lock = lock_logins(logins_file);
  settings.token = read_token(token_file);
  StoredLogins logins(logins_file);
  StoredLogins::Login* login = logins.find(settings.token.value_or(""));
  const std::optional<int64_t> left = seconds_left(login);
  if (!left || *left > kRefreshMarginSeconds) return settings;
  settings.token_expired = *left <= 0;
  static std::atomic<std::time_t> next_try = 0;  // a run fetches several repositories
  if (std::time(nullptr) < next_try) return settings;
  next_try = std::time(nullptr) + kSecondsBetweenTries;

  try {
    if (!lock) throw MachineError("{}.lock cannot be taken", logins_file.string());
    SecretFile new_logins(logins_file);
    SecretFile new_token(token_file);
    refresh(settings, *login);
    new_logins.write(logins.text());
    if (read_token(token_file) == settings.token) new_token.write(login->at("hf_token"));  // unless the user switched
    settings.token = login->at("hf_token");
    settings.token_expired = false;
  } catch (const std::runtime_error& error) {
    log::warning("the Hugging Face login in {} {}, and is not refreshed: {}. Run `hf auth login --force`.",
                 token_file.string(), settings.token_expired ? "has expired" : "expires within a day", error.what());
  }
  return settings;
}

}  // namespace finetune::hub
