#include "weights/weight_files.h"

#include <fmt/ranges.h>

#include "base/json.h"
#include "base/sha256.h"
#include "gguf/base.h"

namespace finetune {
namespace {

void add_samples(Sha256& hash, std::string_view bytes) {
  constexpr size_t kSamples = 4;
  constexpr size_t kSampleBytes = 4096;
  const size_t span = bytes.size() - std::min(bytes.size(), kSampleBytes);
  for (size_t sample = 0; sample < kSamples; ++sample)
    hash.add(bytes.substr(span * sample / (kSamples - 1), kSampleBytes));
}

}  // namespace

bool WeightFiles::exist(const fs::path& folder) {
  return fs::exists(folder / "model.safetensors") || fs::exists(folder / "model.safetensors.index.json") ||
         !gguf_files_of(folder).empty();
}

WeightFiles::WeightFiles(const fs::path& folder) : folder_(folder), listing_(folder / "model.safetensors") {
  if (const std::vector<fs::path> paths = gguf_files_of(folder); !paths.empty()) {
    gguf_ = std::make_shared<const GgufWeights>(paths);
    listing_ = paths.front();
    return;
  }
  const fs::path index = folder / "model.safetensors.index.json";
  if (fs::exists(listing_) || !fs::exists(index)) {
    const auto file = shards_.emplace_back(std::make_shared<const SafetensorsFile>(listing_));
    for (const auto& [name, tensor] : file->tensors()) files_[name] = file;
    return;
  }
  listing_ = index;
  std::map<std::string, std::shared_ptr<const SafetensorsFile>> shards;
  const Fields fields(read_json(index), index.string());
  for (const auto& [name, shard] : fields.get<std::map<std::string, std::string>>("weight_map")) {
    if (fs::path(shard).filename() != shard) fields.fail("weight_map", "names a file outside the folder: " + shard);
    auto& file = shards[shard];
    if (!file) file = shards_.emplace_back(std::make_shared<const SafetensorsFile>(folder / shard));
    if (!file->tensors().contains(name)) {
      throw InputError("{}: tensor {} is missing, though {} lists it here. Check that all files come from one model.",
                       file->path().string(), name, index.filename().string());
    }
    files_[name] = file;
  }
}

bool WeightFiles::has(const std::string& name) const {
  return gguf_ ? gguf_->model().counterparts.contains(name) : files_.contains(name);
}

Tensor WeightFiles::tensor(const std::string& name) const {
  return gguf_ ? gguf_->tensor(name) : files_.at(name)->tensors().at(name);
}

Tensor WeightFiles::floats(const std::string& name, at::IntArrayRef shape) const {
  if (!gguf_ && has(name)) return files_.at(name)->floats(name, shape);
  if (has(name) && gguf_->model().counterparts.at(name).shape == shape) return gguf_->tensor(name);
  throw InputError("{}: tensor {} is missing, and config.json calls for it. Check that all files come from one model.",
                   listing_.string(), name);
}

bool WeightFiles::stacks(const Architecture& model, const ModulePlace& place) const {
  if (place.expert < 0) return false;
  const std::string stack = model.weight_path(place.layer, model.projection_of(place).stack.tensor);
  return has(stack) || has(stack + "_blocks");  // the second in MXFP4
}

std::optional<StoredBlocks> WeightFiles::blocks(const std::string& module) const {
  return gguf_ ? gguf_->blocks(module + ".weight") : std::nullopt;
}

std::string WeightFiles::name_of(const Architecture& model, const ModulePlace& place, Part part) const {
  if (!stacks(model, place)) return model.weight_path(place) + (part == Part::Bias ? ".bias" : ".weight");
  return model.weight_path(place.layer, model.projection_of(place).stack.tensor) + (part == Part::Bias ? "_bias" : "");
}

Tensor WeightFiles::floats(const Architecture& model, const ModulePlace& place, Part part) const {
  const std::string name = name_of(model, place, part);
  if (!stacks(model, place))
    return part == Part::Bias ? floats(name, {place.out}) : floats(name, {place.out, place.in});
  const Projection& projection = model.projection_of(place);
  const std::vector<int64_t> shape =
      part == Part::Bias ? std::vector{projection.stack.experts, projection.out} : stack_shape(projection);
  const std::vector<int64_t> turned = {shape[0], shape.back(), shape[1]};  // as Qwen3-VL was published
  const bool is_turned = part == Part::Weight && shape != turned && has(name) && tensor(name).sizes() == turned;
  return view_in_stack(is_turned ? floats(name, turned).mT() : floats(name, shape), projection, place);
}

std::vector<int64_t> stack_shape(const Projection& projection) {
  if (projection.stack.transposed) return {projection.stack.experts, projection.in, projection.out};
  return {projection.stack.experts, projection.out, projection.in};
}

Tensor view_in_stack(const Tensor& stack, const Projection& projection, const ModulePlace& place) {
  const Tensor rows = projection.stack.transposed ? stack[place.expert].t() : stack[place.expert];
  if (!projection.stack.interleaved) return rows.narrow(0, place.first_out, place.out);
  return rows.slice(0, place.first_out / place.out, std::nullopt, std::ssize(projection.modules));
}

void WeightFiles::prefetch(const std::string& name) const {
  gguf_ ? gguf_->prefetch(name) : MappedFile::prefetch(bytes_of(tensor(name)));
}

void WeightFiles::release(const Tensor& part) const {
  if (gguf_ && gguf_->files().holds(part)) MappedFile::release(bytes_of(part));
  for (const auto& shard : shards_) {
    if (shard->holds(part)) MappedFile::release(bytes_of(part));
  }
}

std::vector<std::string> WeightFiles::names() const {
  std::vector<std::string> all;
  for (const auto& [name, file] : files_) all.push_back(name);
  if (gguf_) {
    for (const auto& [name, counterpart] : gguf_->model().counterparts) all.push_back(name);
  }
  return all;
}

bool WeightFiles::unties_head(const Architecture& model) const {
  constexpr int64_t kRowsAtOnce = 4096;
  const std::string head_name = model.naming.head + ".weight";
  const std::string embedding_name = model.embedding_path() + ".weight";
  if (!model.tied_head || !has(head_name) || !has(embedding_name)) return false;
  const Tensor head = tensor(head_name);
  const Tensor embedding = tensor(embedding_name);
  if (!head.is_floating_point() || head.dim() != 2 || head.sizes() != embedding.sizes())
    return false;  // a quantised copy
  for (int64_t first = 0; first < head.size(0); first += kRowsAtOnce) {
    const Tensor ours = head.slice(0, first, first + kRowsAtOnce);
    const Tensor theirs = embedding.slice(0, first, first + kRowsAtOnce);
    const bool same = bytes_of(ours) == bytes_of(theirs) || ours.to(at::kFloat).equal(theirs.to(at::kFloat));
    release(ours);
    release(theirs);
    if (!same) return true;
  }
  return false;
}

std::string WeightFiles::fingerprint() const {
  Sha256 hash;
  if (gguf_) {  // by the file's own terms, which hold whatever config.json a later version derives
    hash.add(gguf_->model().digest_of_keys);
    for (const auto& [description, bytes] : gguf_->contents()) add_samples(hash.add(description), bytes);
    return hash.finish();
  }
  Json config = read_json(folder_ / "config.json");
  for (const char* incidental : {"_name_or_path", "transformers_version"}) config.erase(incidental);
  hash.add(config.dump());
  for (const auto& [name, file] : files_) {
    const Tensor& tensor = file->tensors().at(name);
    const std::string_view bytes = bytes_of(tensor);
    hash.add(fmt::format("{} [{}] {}\n", name, fmt::join(tensor.sizes(), ","), bytes.size()));
    add_samples(hash, bytes);
  }
  return hash.finish();
}

}  // namespace finetune
