#include "telemetry/http_message.h"

#include <fmt/format.h>
#include <microhttpd.h>
#include <poll.h>

#include <algorithm>

#include "base/strings.h"

namespace finetune {
namespace {

std::optional<std::string> connection_value(MHD_Connection* connection, MHD_ValueKind kind, const char* name) {
  const char* value = MHD_lookup_connection_value(connection, kind, name);
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

std::string url_decoded(std::string_view encoded) {
  std::string text(encoded);
  std::ranges::replace(text, '+', ' ');
  text.resize(MHD_http_unescape(text.data()));
  return text;
}

// The library's reader refuses a bare `=` or line break in a value, which `curl -d` sends as it is.
HttpRequest::Form read_url_encoded(std::string_view body, size_t most_fields) {
  HttpRequest::Form form;
  while (!body.empty() && form.size() <= most_fields) {
    const std::string_view field = body.substr(0, body.find('&'));
    const std::string_view name = field.substr(0, field.find('='));
    if (!name.empty()) form[url_decoded(name)] = url_decoded(field.substr(std::min(name.size() + 1, field.size())));
    body.remove_prefix(std::min(field.size() + 1, body.size()));
  }
  return form;
}

HttpRequest::Form read_multipart(MHD_Connection* connection, std::string_view body, size_t most_fields) {
  constexpr size_t kBufferBytes = 4096;  // which holds a part's header
  struct Reading {
    HttpRequest::Form form;
    size_t most_fields;
  } reading{{}, most_fields};
  const auto add = [](void* state, MHD_ValueKind, const char* name, const char*, const char*, const char*,
                      const char* data, uint64_t offset, size_t size) {
    auto& [form, most] = *static_cast<Reading*>(state);
    if (name == nullptr) return MHD_NO;
    form[name].replace(offset, std::string::npos, std::string_view(data, size));
    return form.size() <= most ? MHD_YES : MHD_NO;
  };
  MHD_PostProcessor* reader = MHD_create_post_processor(connection, kBufferBytes, add, &reading);
  const bool read = reader != nullptr && MHD_post_process(reader, body.data(), body.size()) == MHD_YES;
  const bool ended = MHD_destroy_post_processor(reader) == MHD_YES;
  if ((read && ended) || reading.form.size() > most_fields) return std::move(reading.form);
  throw Refusal(400, "the body is not a multipart form. Check its boundary, and give each part a name.");
}

}  // namespace

std::optional<std::string> HttpRequest::header(const char* name) const {
  return connection_value(connection_, MHD_HEADER_KIND, name);
}

std::optional<std::string> HttpRequest::parameter(const char* name) const {
  return connection_value(connection_, MHD_GET_ARGUMENT_KIND, name);
}

bool HttpRequest::has_type(std::string_view content_type) const {
  return ascii_lower(header("Content-Type").value_or("")).starts_with(content_type);
}

HttpRequest::Form HttpRequest::form(size_t most_fields) const {
  Form form = has_type("multipart/form-data") ? read_multipart(connection_, body, most_fields)
                                              : read_url_encoded(body, most_fields);
  if (form.size() > most_fields) throw Refusal(413, fmt::format("a form may have {} fields. Send fewer.", most_fields));
  return form;
}

bool HttpRequest::client_has_left() const {
  pollfd client{MHD_get_connection_info(connection_, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd, POLLRDHUP, 0};
  return poll(&client, 1, /*timeout=*/0) > 0;
}

}  // namespace finetune
