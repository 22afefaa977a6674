#pragma once

#include <string>

#include "base/files.h"

namespace finetune::hub {

// The hub's etag is the SHA-256 of a large file and the SHA-1 of a small one. A mirror's may be of another form,
// which says nothing of the content and so matches any.
bool matches_etag(const fs::path& path, const std::string& etag);

}  // namespace finetune::hub
