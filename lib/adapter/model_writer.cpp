#include "adapter/model_writer.h"

#include "base/error.h"
#include "base/files.h"
#include "base/progress.h"
#include "text/tokenizer_files.h"
#include "weights/bnb_format.h"

namespace finetune {
namespace {

constexpr size_t kShardBytes = 5'000'000'000;
constexpr size_t kHeaderBytesPerTensor = 160;  // beyond its name

// Streams tensors into safetensors files. Each starts with room for its header, which is filled in at its end.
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
  int64_t done = 0;
  for (const std::string& name : weights.names()) {
    if (const auto place = weights.place_of(name); place && format.quantization) {
      const std::string module = weights.architecture().weight_path(*place);
      for (const auto& [key, tensor] : bnb::tensors_of(module, format.quantise(*place), torch_name(format.dtype))) {
        writer.add(key, tensor.cpu());
      }
    } else {
      const Tensor tensor = weights.read(name);
      writer.add(name, tensor.is_floating_point() ? tensor.to(format.dtype) : tensor);
      weights.files().release(tensor);
    }
    progress.update(++done);
  }
  writer.finish();
}

void describe_as_classifier(Json& description) {
  for (Json& name : description["architectures"]) {
    const std::string whole = name;
    name = whole.substr(0, whole.rfind("For")) + (description["model_type"] == "gemma3_text" ? "Text" : "") +
           "ForSequenceClassification";
  }
  description["id2label"] = {{"0", "LABEL_0"}};
  description["label2id"] = {{"LABEL_0", 0}};
}

Json describe_model(const MergedWeights& weights, const FolderFormat& format, const Config& config) {
  Json description = read_json(weights.files().folder() / "config.json");
  const bool beside_vision = weights.architecture().beside_vision;
  Json& decoder = beside_vision ? description["text_config"] : description;
  override_rope_scaling(config.model_parameters, decoder);
  if (config.model_parameters.rope_type == "yarn") {  // which Transformers assumes, but vLLM requires
    const char* key = "original_max_position_embeddings";
    decoder["rope_scaling"][key] = decoder.value(key, Json(weights.architecture().context));
  }
  if (const Architecture& model = weights.architecture(); model.vocabulary > model.stored_vocabulary)
    decoder["vocab_size"] = model.vocabulary;
  description.erase("auto_map");  // it names Python files that are not exported, for a family that Transformers has
  description["tie_word_embeddings"] = decoder["tie_word_embeddings"] = weights.tied();
  description["dtype"] = description["torch_dtype"] = torch_name(format.dtype);
  description.erase("quantization_config");
  if (weights.is_reward_model()) describe_as_classifier(description);
  if (!format.quantization) return description;
  std::vector<std::string> plain = {weights.is_reward_model() ? "score" : "lm_head"};
  if (beside_vision) plain.insert(plain.end(), {".*vision_tower", ".*multi_modal_projector"});
  description["quantization_config"] = bnb::config_of(*format.quantization, torch_name(format.dtype), plain);
  return description;
}

}  // namespace

void write_model_folder(const fs::path& folder, MergedWeights& weights, const FolderFormat& format,
                        const Config& config) {
  make_directories(folder);
  write_json(folder / "config.json", describe_model(weights, format, config));
  const auto chat_template = format.chat_template ? format.chat_template : configured_chat_template(config.prompt);
  copy_tokenizer_files(weights.architecture().tokenizer.folder, folder, chat_template);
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
