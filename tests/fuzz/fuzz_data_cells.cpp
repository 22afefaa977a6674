// A prompt template, a line break, and a cell that is also read as a date.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "data/read/table.h"
#include "text/prompt_template.h"

using namespace finetune;

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string_view text(data, size);
  const size_t end = std::min(text.find('\n'), size);
  const std::string_view cell = text.substr(std::min(end + 1, size));
  ensure(std::isfinite(read_time(cell).value_or(0)), "a time is finite");
  try {
    const PromptTemplate prompt(std::string(text.substr(0, end)), "task", "input");
    prompt.render(std::vector(prompt.columns().size(), cell));
  } catch (const Error& error) {
    ensure(std::string_view(error.what()).starts_with("prompt.template"), "an error names the key");
  }
  return 0;
}
