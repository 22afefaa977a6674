#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

struct MHD_Connection;

namespace finetune {

// A request that is not answered, with its HTTP status.
struct Refusal : std::runtime_error {
  Refusal(int status, const std::string& message, std::string parameter = {}, std::string code = {})
      : std::runtime_error(message), status(status), parameter(std::move(parameter)), code(std::move(code)) {}

  int status;
  std::string parameter;
  std::string code;
};

class HttpRequest {
 public:
  using Form = std::map<std::string, std::string>;

  HttpRequest(MHD_Connection* connection, std::string method, std::string path)
      : method(std::move(method)), path(std::move(path)), connection_(connection) {}

  std::optional<std::string> header(const char* name) const;
  std::optional<std::string> parameter(const char* name) const;  // of the query
  bool has_type(std::string_view content_type) const;
  // The fields of a multipart or URL-encoded body. A broken form, or one with more fields, is a Refusal.
  Form form(size_t most_fields) const;
  bool client_has_left() const;

  std::string method;
  std::string path;
  std::string_view body;  // while the request is being answered

 private:
  MHD_Connection* connection_;
};

// The next piece of a body that is made while it is sent.
struct BodyPiece {
  enum class Then { More, End, Abort };

  std::string text;  // empty if nothing has come after a short wait
  Then then = Then::More;
};

struct HttpResponse {
  int status = 200;
  std::string content_type;
  std::string body;
  std::function<BodyPiece()> stream;  // in place of `body`. It is dropped once the client has left
  std::vector<std::pair<std::string, std::string>> headers;
};

}  // namespace finetune
