#include "base/json.h"
#include "commands.h"
#include "config_source.h"
#include "data/read/sources.h"
#include "gguf/base.h"

namespace finetune {

int run_download(const Options& options) {
  const Config config = load_config(completed(options.config, Network::Allowed));
  const LocalModel model = fetch_base(config.base_model, ModelFiles::All);
  log::info("Model: {}", model.folder.string());
  for (const fs::path& file : gguf_files_of(model.folder)) log::info("GGUF file: {}", file.string());
  OrderedJson result = {{"model", model.folder.string()},
                        {"commit", model.commit ? OrderedJson(*model.commit) : OrderedJson()},
                        {"adapter", nullptr},
                        {"data", OrderedJson::array()}};
  if (const auto& name = config.adapter.pretrained_adapter_weights) {
    const std::string folder = fetch_adapter(*name).folder.string();
    log::info("Adapter: {}", folder);
    result["adapter"] = folder;
  }
  for (const fs::path& file : download_data(config)) {
    log::info("Data: {}", file.string());
    result["data"].push_back(file.string());
  }
  if (options.json) fmt::print("{}\n", dump_json(result));
  return 0;
}

}  // namespace finetune
