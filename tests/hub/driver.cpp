// Calls lib/hub for the Python tests:  hub_driver model|description|adapter|dataset NAME [COMMIT or SPLIT]

#include <fmt/format.h>

#include "base/error.h"
#include "base/log.h"
#include "hub/hub.h"

namespace finetune {
namespace {

void run(const std::vector<std::string>& arguments) {
  const std::string& kind = arguments.at(0);
  const std::string& name = arguments.at(1);
  if (kind == "dataset") {
    const std::string split = arguments.back().starts_with('#') ? arguments.back().substr(1) : "";
    for (const DataFile& file : fetch_dataset(name, part_called(arguments.back()), split))
      fmt::print("{}\n", file.path.string());
    return;
  }
  const auto commit = arguments.size() > 2 ? std::optional(arguments[2]) : std::nullopt;
  const ModelFiles files = kind == "model" ? ModelFiles::All : ModelFiles::Description;
  const LocalModel model = kind == "adapter" ? fetch_adapter(name) : fetch_model(name, files, commit);
  fmt::print("{}\n{}\n", model.folder.string(), model.commit.value_or(""));
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  try {
    finetune::run({argv + 1, argv + argc});
    return 0;
  } catch (const finetune::Error& error) {
    finetune::log::write(finetune::log::Level::Error, error.what());
    return static_cast<int>(error.code());
  }
}
