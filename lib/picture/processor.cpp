#include "picture/processor.h"

#include "picture/processors/family.h"

namespace finetune {
namespace {

using pictures::ProcessorFamily;
using pictures::ProcessorFiles;
using pictures::ProcessorSettings;

std::optional<ProcessorFamily> find_processor_family(const ProcessorFiles& files) {
  for (const ProcessorFamily& family : {pictures::gemma3_processor(), pictures::gemma4_processor(),
                                        pictures::idefics3_processor(), pictures::qwen_processor()}) {
    if (std::ranges::count(family.types, files.type()) > 0) return family;
  }
  return std::nullopt;
}

// A file's older keys take precedence over `size`, so an override of `size` must also replace those.
Json with_older_keys(Json overrides, const Fields& stored) {
  for (const auto& [older, key] :
       {std::pair{"min_pixels", "size.shortest_edge"}, {"max_pixels", "size.longest_edge"}}) {
    const Json area = at_key(overrides, key);
    if (stored.has(older) && !area.is_null() && overrides[older].is_null()) overrides[older] = area;
  }
  return overrides;
}

ProcessorSettings read_processor_settings(const ProcessorFiles& files, const ProcessorFamily& family,
                                          const Json& overrides) {
  Json defaults = {{"do_resize", true},    {"do_rescale", true}, {"rescale_factor", 1.0 / 255},
                   {"do_normalize", true}, {"image_mean", 0.5},  {"image_std", 0.5}};
  std::vector<std::string> overridable = family.overridable;
  overridable.emplace_back("resample");
  for (const auto& entry : defaults.items()) overridable.push_back(entry.key());
  defaults.update(Json::parse(family.defaults));
  return {files, defaults, overridable, with_older_keys(overrides, files.image)};
}

}  // namespace

std::unique_ptr<const PictureProcessor> load_picture_processor(const fs::path& folder, const Json& overrides) {
  const ProcessorFiles files(folder);
  const auto family = find_processor_family(files);
  return family ? family->make(read_processor_settings(files, *family, overrides)) : nullptr;
}

void write_processor_overrides(const fs::path& folder, const Json& overrides) {
  if (overrides.empty()) return;
  const ProcessorFiles files(folder);
  const auto family = find_processor_family(files);
  if (!family) return;
  const ProcessorSettings settings = read_processor_settings(files, *family, overrides);
  const auto change = [&](Json& image) {
    for (const auto& entry : settings.overrides().items()) image[entry.key()] = settings.value(entry.key());
  };
  edit_json(folder / "preprocessor_config.json", change);
  if (files.processor.has("image_processor"))
    edit_json(folder / "processor_config.json", [&](Json& processor) { change(processor["image_processor"]); });
}

}  // namespace finetune
