#include "hub/splits.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <functional>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace finetune {

std::optional<Part> part_called(std::string_view word) {
  const std::string name = ascii_lower(word);
  if (name == "train" || name == "training") return Part::Training;
  if (name == "validation" || name == "valid" || name == "val" || name == "dev") return Part::Validation;
  if (name == "test" || name == "testing" || name == "eval" || name == "evaluation") return Part::Test;
  return std::nullopt;
}

std::optional<Part> part_in(std::string_view name) {
  std::string words(name);
  std::ranges::replace_if(
      words, [](uint8_t letter) { return std::isalpha(letter) == 0; }, ' ');
  for (const std::string& word : split(words, ' ')) {
    if (const auto part = part_called(word)) return part;
  }
  return std::nullopt;
}

DataFile with_named_part(const fs::path& path) {
  const std::optional<Part> part = part_in(path.filename().string());
  return {path, part ? part : part_in(path.parent_path().filename().string())};
}

void keep_split(std::vector<DataFile>& files, const std::string& name, std::string_view source) {
  const std::optional<Part> part = part_called(name);
  const auto is_named = [&](const DataFile& file) {
    if (!file.split.empty()) return file.split == name;
    const std::string own = file.path.filename();
    return own.starts_with(name + "-") || own.starts_with(name + ".") || file.path.parent_path().filename() == name;
  };
  const auto is_of_part = [&](const DataFile& file) { return part && file.split.empty() && file.part == part; };
  const bool undivided = files.size() == 1 || std::ranges::all_of(files, [](const DataFile& file) {
                           return !file.part && file.split.empty();
                         });
  if (std::ranges::any_of(files, is_named)) {
    std::erase_if(files, std::not_fn(is_named));
  } else if (std::ranges::any_of(files, is_of_part)) {
    std::erase_if(files, std::not_fn(is_of_part));
  } else if (!undivided || part != Part::Training || files[0].part.value_or(Part::Training) != Part::Training) {
    std::set<std::string> names;
    for (const DataFile& file : files) {
      if (names.size() < 10) names.insert(file.split.empty() ? file.path.filename().string() : file.split);
    }
    throw InputError("{} has no split '{}'. Choose from what it has: {}.", source, name,
                     join({names.begin(), names.end()}));
  }
}

void keep_part(std::vector<DataFile>& files, Part wanted, std::string_view source) {
  const auto named = std::ranges::find_if(files, [](const DataFile& file) { return file.part.has_value(); });
  const auto differs = [&](const DataFile& file) { return file.part && file.part != named->part; };
  if (std::ranges::none_of(files, differs)) return;
  const char* name = std::array{"training", "validation", "test"}.at(static_cast<size_t>(wanted));
  if (std::ranges::count(files, wanted, &DataFile::part) == 0) {
    throw InputError("{} has several splits, but none for {}. Name the files to use, such as {}.", source, name,
                     named->path.string());
  }
  const size_t others = std::erase_if(files, [&](const DataFile& file) { return file.part != wanted; });
  log::note("{}: using its {} split, and leaving out other files: {}.", source, name, others);
}

}  // namespace finetune
