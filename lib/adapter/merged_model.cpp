#include "adapter/merged_model.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "base/log.h"
#include "base/strings.h"
#include "dist/rank.h"
#include "text/chat_sources.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

constexpr const char* kScore = "score.weight";
constexpr size_t kShardBytes = 5'000'000'000;
constexpr size_t kHeaderBytesPerTensor = 160;  // besides the tensor's name

void heed_signals() {
  if (stop_signal() == 0) return;
  throw Error(static_cast<ExitCode>(exit_code_for_signal(stop_signal())),
              fmt::format("stopped by {} before the model was written.", signal_name(stop_signal())));
}

// Streams tensors into safetensors files. Each file starts with room for its header, which is written last.
class ShardWriter {
 public:
  ShardWriter(fs::path folder, size_t header_room) : folder_(std::move(folder)), header_room_(header_room) {}

  void add(const std::string& name, const Tensor& tensor) {
    if (file_ && offset_ + tensor.nbytes() > kShardBytes) close_shard();
    if (!file_) {
      header_ = {{"__metadata__", {{"format", "pt"}}}};
      file_.emplace(unnamed(shards_.size())).append(header_bytes(header_, header_room_));
      shards_.emplace_back();
      offset_ = 0;
    }
    header_[name] = header_entry(tensor, offset_);
    file_->append(bytes_of(tensor));
    shards_.back().push_back(name);
    offset_ += tensor.nbytes();
    total_ += tensor.nbytes();
  }

  void finish() {
    close_shard();
    if (shards_.size() == 1) return rename_durably(unnamed(0), folder_ / "model.safetensors");
    OrderedJson index = {{"metadata", {{"total_size", total_}}}};
    for (size_t shard = 0; shard < shards_.size(); ++shard) {
      const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards_.size());
      rename_durably(unnamed(shard), folder_ / file);
      for (const std::string& name : shards_[shard]) index["weight_map"][name] = file;
    }
    write_json(folder_ / "model.safetensors.index.json", index);
  }

 private:
  fs::path unnamed(size_t shard) const { return folder_ / fmt::format("shard-{}", shard); }

  void close_shard() {
    const std::string header = header_bytes(header_, header_room_);
    ensure(header.size() == header_bytes(Json::object(), header_room_).size(), "a header fits its room");
    overwrite_start(unnamed(shards_.size() - 1), header);
    file_.reset();
  }

  fs::path folder_;
  size_t header_room_;
  std::optional<AppendedFile> file_;
  Json header_;
  size_t offset_ = 0;
  size_t total_ = 0;
  std::vector<std::vector<std::string>> shards_;
};

std::string torch_name(at::ScalarType dtype) {
  if (dtype == at::kFloat) return "float32";
  return dtype == at::kHalf ? "float16" : "bfloat16";
}

void write_tensors(const fs::path& folder, MergedWeights& weights, const FolderFormat& format) {
  size_t header_room = kHeaderBytesPerTensor;
  for (const std::string& name : weights.names()) {
    header_room += (format.quantization ? 6 : 1) * (name.size() + kHeaderBytesPerTensor);
  }
  ShardWriter writer(folder, header_room);
  ProgressBar progress("writing the model", std::ssize(weights.names()));
  const bool is_16_bit = weights.stored_type() != at::kFloat;
  int64_t done = 0;
  for (const std::string& name : weights.names()) {
    if (const auto place = weights.place_of(name); place && place->role == ModuleRole::Linear && format.quantization) {
      const std::string module = weights.architecture().weight_path(*place);
      for (const auto& [key, tensor] : format.quantise(*place)->tensors_to_store(module, torch_name(format.dtype))) {
        writer.add(key, tensor.cpu());
      }
    } else {
      const Tensor tensor = weights.read(name);
      // A 16-bit model has a few vectors in float32, such as the delta rule's A_log, since they need the precision.
      const bool is_precise = tensor.dim() == 1 && tensor.scalar_type() == at::kFloat && is_16_bit;
      writer.add(name, tensor.is_floating_point() && !is_precise ? tensor.to(format.dtype) : tensor);
      weights.files().release(tensor);
    }
    progress.update(++done);
  }
  writer.finish();
}

Json describe_model(const MergedWeights& weights, const FolderFormat& format, const Config& config) {
  Json description = read_json(weights.files().folder() / "config.json");
  const Architecture& model = weights.architecture();
  Json& decoder = model.naming.towers.empty() ? description : description["text_config"];
  override_rope_scaling(config.model_parameters, decoder);
  if (config.model_parameters.rope_type == "yarn") {  // Transformers has a default for the key; vLLM has none
    const char* key = "original_max_position_embeddings";
    decoder["rope_scaling"][key] = decoder.value(key, Json(model.context));
  }
  if (model.vocabulary > model.stored_vocabulary) decoder["vocab_size"] = model.vocabulary;
  description.erase("auto_map");  // auto_map's Python files are not exported, and Transformers has the family
  description["tie_word_embeddings"] = decoder["tie_word_embeddings"] = weights.tied();
  description["dtype"] = description["torch_dtype"] = torch_name(format.dtype);
  description.erase("quantization_config");
  if (weights.is_reward_model()) {
    for (Json& name : description["architectures"]) {
      const std::string whole = name;
      name = whole.substr(0, whole.rfind("For")) + model.naming.classifier;
    }
    description["id2label"] = {{"0", "LABEL_0"}};
    description["label2id"] = {{"LABEL_0", 0}};
  }
  if (!format.quantization) return description;
  std::vector<std::string> plain = {weights.is_reward_model() ? "score" : "lm_head"};
  for (const std::string& tower : model.naming.towers) plain.push_back(".*" + tower);
  if (model.layer_input_size > 0) plain.push_back(".*" + split(model.layer_input_projection_path(), '.').back());
  for (const Projection& projection : model.projections()) {
    if (projection.role == ModuleRole::Gate) plain.push_back(".*" + projection.modules.front().name);
  }
  description["quantization_config"] = describe_for_transformers(*format.quantization, torch_name(format.dtype), plain);
  return description;
}

}  // namespace

MergedWeights::MergedWeights(WeightReader& reader, AdapterValues adapter, MergeInto into)
    : reader_(reader), adapter_(std::move(adapter)), into_(into) {
  const Architecture& model = architecture();
  const std::string head = model.naming.head + ".weight";
  names_ = weight_names(files(), model);
  std::erase(names_, head);
  std::set<std::string> joined;  // experts' modules in the files, which Transformers reads only from stacks
  for (const ModulePlace& place : model.places()) {
    std::string name = files().name_of(model, place);
    if (is_stacked(place) && !files().stacks(model, place)) {
      joined.insert({name, files().name_of(model, place, WeightFiles::Part::Bias)});
      name = model.weight_path(place.layer, model.projection_of(place).stack.tensor);
      if (place.index == 0) names_.push_back(name);
      if (place.index == 0 && model.projection_of(place).bias) names_.push_back(name + "_bias");
    }
    places_.emplace(name, place);
  }
  std::erase_if(names_, [&](const std::string& name) { return joined.contains(name); });
  if (is_reward_model() || !tied()) names_.push_back(is_reward_model() ? kScore : head);
}

bool MergedWeights::is_stacked(const ModulePlace& place) const {
  return files().stacks(architecture(), place) || (place.expert >= 0 && architecture().naming.needs_stacks);
}

std::optional<ModulePlace> MergedWeights::place_of(const std::string& name) const {
  const auto found = places_.find(name);
  if (found == places_.end() || is_stacked(found->second)) return std::nullopt;
  return found->second;
}

at::ScalarType MergedWeights::stored_type() const {
  const Architecture& model = architecture();
  if (find_packed(files(), model, model.embedding_path())) return at::kBFloat16;
  const Tensor embedding = files().floats(model.embedding_path() + ".weight", {model.stored_vocabulary, model.hidden});
  return embedding.element_size() == 2 ? embedding.scalar_type() : at::kFloat;
}

Tensor MergedWeights::base_of(const ModulePlace& place) {
  heed_signals();
  return into_ == MergeInto::Trained ? reader_.held(place)->dequantised() : reader_.original(place);
}

void MergedWeights::merge(const ModulePlace& place, const Tensor& weight) const {
  const std::optional<ops::LoraModule> module = adapter_.module(place);
  if (!module) return;
  add_low_rank(*module, 1, weight);
  if (!module->magnitudes.defined()) return;
  weight.mul_(module->magnitudes.to(weight.device()).div(weight.norm(2, 1).clamp_min(1e-30)).unsqueeze(1));
}

Tensor MergedWeights::embedding_matrix(bool of_head) {
  const Architecture& model = architecture();
  const std::string module = of_head ? model.head_path() : model.embedding_path();
  const std::vector<int64_t> stored = {model.stored_vocabulary, model.hidden};
  Tensor matrix = of_head ? adapter_.head() : adapter_.embedding();
  if (!matrix.defined()) {
    const bool plain = !is_quantised(files(), module) && !find_packed(files(), model, module);
    matrix = plain ? files().floats(module + ".weight", stored) : dequantised(module, stored);
  }
  if (const int64_t added = model.vocabulary - matrix.size(0); added > 0)
    matrix = at::cat({matrix, matrix.new_zeros({added, model.hidden})});
  if (!adapter_.flat.defined()) return matrix;

  const AdapterLayout& layout = *adapter_.layout;
  if (const Tensor rows = (of_head ? layout.head_rows() : layout.embedding_rows()).in(adapter_.flat); rows.defined()) {
    const Tensor ids = at::tensor(of_head ? layout.style().head_ids : layout.style().embedding_ids);
    matrix = matrix.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).index_copy_(0, ids, rows);
  }
  if (const auto lora = layout.head_lora(adapter_.flat); lora && of_head) {
    matrix = matrix.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    add_low_rank(*lora, 1, matrix);
  }
  return matrix;
}

Tensor MergedWeights::dequantised(const std::string& module, at::IntArrayRef shape) {
  const Tensor weight = at::empty(shape, reader_.device());
  reader_.read(module, weight);
  return weight.cpu();
}

Tensor MergedWeights::read(const ModulePlace& place) {
  const Tensor weight = base_of(place);
  merge(place, weight);
  return weight.cpu();
}

Tensor MergedWeights::read(const std::string& name) {
  const Architecture& model = architecture();
  heed_signals();
  if (const auto place = place_of(name)) return read(*place);
  const bool joins_biases = name.ends_with("_bias") && !files().has(name);
  if (const auto [first, end] = places_.equal_range(joins_biases ? name.substr(0, name.rfind('_')) : name);
      first != end) {
    const Projection& projection = model.projection_of(first->second);
    Tensor stack =
        at::empty(joins_biases ? std::vector{projection.stack.experts, projection.out} : stack_shape(projection));
    for (const auto& [same, place] : std::ranges::subrange(first, end)) {
      view_in_stack(stack, projection, place)
          .copy_(joins_biases ? files().floats(model, place, WeightFiles::Part::Bias) : read(place));
    }
    const bool is_turned = !joins_biases && files().has(name) && files().tensor(name).sizes() != stack.sizes();
    return is_turned ? stack.mT().contiguous() : stack;  // as the files have it
  }
  if (name == kScore && is_reward_model()) return adapter_.scalar();
  if (name == model.embedding_path() + ".weight") return embedding_matrix(/*of_head=*/false);
  if (name == model.naming.head + ".weight") return embedding_matrix(/*of_head=*/true);
  const std::string module = name.substr(0, name.rfind('.'));  // such as a vision tower's
  if (!name.ends_with(".weight")) return files().tensor(name);
  if (is_quantised(files(), module)) return dequantised(module, quantised_shape(files(), module));
  return find_packed(files(), model, module) ? dequantised_module(files(), model, module) : files().tensor(name);
}

void write_model_folder(const fs::path& folder, MergedWeights& weights, const FolderFormat& format,
                        const Config& config) {
  make_directories(folder);
  write_json(folder / "config.json", describe_model(weights, format, config));
  const fs::path& tokenizer = weights.architecture().tokenizer.folder;
  copy_tokenizer_files(
      tokenizer, folder,
      format.chat_template ? format.chat_template : configured_chat_template(config.prompt, tokenizer));
  write_tensors(folder, weights, format);
}

std::optional<std::string> why_not_a_written_model(const fs::path& folder) {
  bool has_weights = false;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder);
    const bool weights =
        name.starts_with("model") && name.ends_with(".safetensors") && name.find('/') == std::string::npos;
    has_weights = has_weights || weights;
    if (weights || name == "config.json" || name == "model.safetensors.index.json" ||
        name == "additional_chat_templates" || std::ranges::count(kTokenizerFiles, name) > 0)
      continue;
    return fmt::format("it holds {}, which is no part of a model", name);
  }
  return has_weights ? std::nullopt : std::optional("it holds no model");
}

}  // namespace finetune
