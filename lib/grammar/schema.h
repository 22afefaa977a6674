#pragma once

#include "base/json.h"

namespace finetune {

// A schema that cannot be enforced. The message names the keyword, and the caller adds the file or the parameter.
struct SchemaError : ConfigError {
  using ConfigError::ConfigError;
};

// XGrammar passes over much of what it cannot enforce. This returns a JSON Schema that XGrammar enforces in full, and
// whose every instance is also an instance of the user's `schema`.
OrderedJson enforceable_schema(const OrderedJson& schema);

// The same for a file, which may also hold OpenAI's `response_format` around the schema.
OrderedJson read_schema_file(const fs::path& path);

}  // namespace finetune
