#include "track/mlflow_client.h"

#include <curl/curl.h>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {
namespace {

constexpr long kRequestSeconds = 30;
constexpr size_t kMostReplyBytes = 4 << 20;

size_t keep_reply(char* bytes, size_t /*one*/, size_t size, void* reply) {
  return static_cast<std::string*>(reply)->append(bytes, size).size() > kMostReplyBytes ? 0 : size;
}

int is_abandoned(void* abandoned, curl_off_t /*to_get*/, curl_off_t /*got*/, curl_off_t /*to_send*/,
                 curl_off_t /*sent*/) {
  return (*static_cast<std::function<bool()>*>(abandoned))() ? 1 : 0;
}

void authenticate(CURL* curl) {
  const auto user = environment("MLFLOW_TRACKING_USERNAME");
  const auto password = environment("MLFLOW_TRACKING_PASSWORD");
  if (user && password) {
    curl_easy_setopt(curl, CURLOPT_USERNAME, user->c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, password->c_str());
  } else if (const auto token = environment("MLFLOW_TRACKING_TOKEN")) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, std::string(trim(*token)).c_str());
  }
  if (const auto certificates = environment("MLFLOW_TRACKING_SERVER_CERT_PATH"))
    curl_easy_setopt(curl, CURLOPT_CAINFO, certificates->c_str());
}

TrackerFault fault_of(long status, const Json& answer) {
  using Kind = TrackerFault::Kind;
  // The server's own message is left out, since it may repeat a header.
  std::string code = answer.contains("error_code") ? answer["error_code"].dump() : "";
  std::erase_if(code, [](char letter) { return letter != '_' && (letter < 'A' || letter > 'Z'); });
  std::string message = fmt::format("it answered HTTP {}{}", status, code.empty() ? "" : " " + code);
  if (status == 408 || status == 429 || status >= 500) return TrackerFault(message, Kind::Passing, code);
  if (status == 401 || status == 403) message += "; check MLFLOW_TRACKING_TOKEN, or _USERNAME and _PASSWORD";
  if (environment("MLFLOW_WORKSPACE")) message += "; check that it has the workspace in MLFLOW_WORKSPACE";
  const bool refusal = status == 400 || status == 413 || code == "RESOURCE_DOES_NOT_EXIST";
  return TrackerFault(message, refusal ? Kind::Refusal : Kind::Lasting, code);
}

}  // namespace

std::string mlflow_uri() {
  std::string uri(trim(environment("MLFLOW_TRACKING_URI").value_or("")));
  if (!uri.starts_with("http://") && !uri.starts_with("https://")) {
    throw ConfigError(
        "--mlflow: MLFLOW_TRACKING_URI {}. Set it to a tracking server's address, such as http://localhost:5000; "
        "`mlflow server` starts one.",
        uri.empty() ? "is not set" : "does not start with http:// or https://");
  }
  while (uri.ends_with('/')) uri.pop_back();
  return uri;
}

MlflowClient::MlflowClient(std::function<bool()> abandoned)
    : uri_(mlflow_uri()), abandoned_(std::move(abandoned)), curl_(curl_easy_init(), curl_easy_cleanup) {}

std::string MlflowClient::escape(std::string_view text) const {
  const std::unique_ptr<char, void (*)(void*)> escaped(curl_easy_escape(curl_.get(), std::string(text).c_str(), 0),
                                                       curl_free);
  return escaped.get();
}

Json MlflowClient::get(const std::string& method, const std::string& name, const std::string& value) {
  return send("GET", fmt::format("mlflow/{}?{}={}", method, name, escape(value)), "");
}

void MlflowClient::upload(const std::string& artifacts, const std::string& name, const std::string& content) {
  constexpr std::string_view kServed = "mlflow-artifacts:/";
  if (!artifacts.starts_with(kServed)) throw TrackerFault("it takes no artifacts; start it with --serve-artifacts");
  std::string path = artifacts.substr(kServed.size());
  if (path.starts_with('/')) path.erase(0, path.find('/', 1) + 1);  // a host, which is this server
  send("PUT", fmt::format("mlflow-artifacts/artifacts/{}/{}", path, name), content);
}

Json MlflowClient::send(const char* verb, const std::string& path, const std::string& body) {
  CURL* curl = curl_.get();
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, path.starts_with("mlflow/") ? "Content-Type: application/json"
                                                             : "Content-Type: application/octet-stream"),
      curl_slist_free_all);
  if (const auto workspace = environment("MLFLOW_WORKSPACE"))  // escaping changes no name that is valid
    curl_slist_append(headers.get(), ("X-MLFLOW-WORKSPACE: " + escape(trim(*workspace))).c_str());
  std::string reply;
  curl_easy_reset(curl);  // keeps the open connection
  curl_easy_setopt(curl, CURLOPT_URL, (uri_ + "/api/2.0/" + path).c_str());
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, verb);
  if (!body.empty()) {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.data());
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
  }
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "finetune");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, kRequestSeconds);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, keep_reply);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, is_abandoned);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &abandoned_);
  authenticate(curl);
  const CURLcode result = curl_easy_perform(curl);
  if (result == CURLE_ABORTED_BY_CALLBACK) throw TrackerFault("it is too slow");
  if (result != CURLE_OK) throw TrackerFault(curl_easy_strerror(result), TrackerFault::Kind::Passing);

  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  Json answer = Json::parse(reply, nullptr, /*allow_exceptions=*/false);
  if (status == 200 && answer.is_object()) return answer;
  throw fault_of(status, answer);
}

}  // namespace finetune
