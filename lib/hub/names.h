#pragma once

#include <string>
#include <string_view>

// Names come from users and from servers, and become parts of paths and URLs, so each kind has its check.
namespace finetune::hub {

enum class RepoKind { Model, Dataset };

struct Repo {
  RepoKind kind;
  std::string id;  // org/name
  std::string revision = "main";

  std::string noun() const { return kind == RepoKind::Model ? "model" : "dataset"; }
};

bool is_repo_id(std::string_view text);
bool is_commit(std::string_view text);
bool is_hexadecimal(std::string_view text, size_t digits);
// Whether it is one plain file name, such as a blob's.
bool is_etag(std::string_view text);
// Whether it is a relative path that stays below the folder it is joined to.
bool stays_inside(std::string_view path);

// Percent-encodes all but letters, digits, "-._~" and the characters of `kept`.
std::string url_encode(std::string_view text, std::string_view kept = "");

}  // namespace finetune::hub
