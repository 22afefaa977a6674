#pragma once

#include <map>

#include "base/json.h"

// A GGUF model's keys and tensors, as the families read them. A key is removed as it is read, and whatever is left in
// the end is refused. So nothing that changes the model goes unnoticed.
namespace finetune {

// The keys that begin with one prefix, such as "llama.", without that prefix.
class GgufKeys {
 public:
  // Moves the keys out of `all`.
  GgufKeys(Json& all, std::string prefix, std::string source);

  bool has(const std::string& key) const { return values_.contains(key); }
  const Json& peek(const std::string& key) const;  // null if the key is absent

  // For bool, double, std::string and Json, and vectors of them. The key is required unless it has a fallback.
  template <typename T>
  T take(const std::string& key, const std::optional<T>& fallback = std::nullopt) {
    if (!has(key) && fallback) return *fallback;
    if (!has(key)) fail(key, "is missing");
    try {
      T value = values_[key].get<T>();
      values_.erase(key);
      return value;
    } catch (const Json::exception&) {
      fail(key, "has the wrong type");
    }
  }
  int64_t take_count(const std::string& key, std::optional<int64_t> fallback = std::nullopt, int64_t most = 1 << 30);
  // Refuses the key, unless it is absent or has that value.
  void expect(const std::string& key, const Json& value);

  void assume(const std::string& key, const Json& value) { values_.emplace(key, value); }  // if the key is absent
  void set(const std::string& key, const Json& value) { values_[key] = value; }
  void rename(const std::string& from, const std::string& to);
  // For keys that do not affect the text model, or only repeat what its tensors show. A `*` at one end of a pattern
  // stands for any text.
  void ignore(std::initializer_list<std::string_view> patterns);
  // A key that is 0 switches its feature off, and so passes.
  void refuse_rest() const;

  [[noreturn]] void fail(const std::string& key, const std::string& problem) const;  // the file is damaged
  [[noreturn]] void refuse(const std::string& key, const Json& value) const;         // we lack the feature

 private:
  Json values_ = Json::object();
  std::string prefix_;
  std::string source_;
};

struct GgufTensor {
  std::vector<int64_t> shape;  // the outermost first
  uint32_t type = 0;           // ggml's number
  size_t part = 0;             // which of a split model's files
  uint64_t offset = 0;         // from that file's start
};

using GgufTensors = std::map<std::string, GgufTensor>;

struct GgufHeader {
  std::string source;  // the first file, for messages
  GgufKeys general;
  GgufKeys model;  // the architecture's keys, and the values of RoPE's vectors under their tensors' names
  GgufKeys tokenizer;
  GgufTensors tensors;
  // If set, added tokens swallow the white space after them, except for these.
  std::optional<std::vector<std::string>> unstripped_tokens;

  bool has(int64_t layer, std::string_view tensor) const { return tensors.contains(name_of(layer, tensor)); }
  // A size of a tensor that must exist. Dimension 0 is the innermost: a matrix's inputs.
  int64_t size_of(const std::string& tensor, size_t dimension) const;
  int64_t size_of(int64_t layer, std::string_view tensor, size_t dimension) const {
    return size_of(name_of(layer, tensor), dimension);
  }
  void rename_tensors(std::string_view old_end, std::string_view new_end);
  void ignore_tensors(std::string_view prefix);
  // Names the pre-tokenizer of a file that has none, as some of Ollama's do.
  void assume_splitter(const std::string& name);

  static std::string name_of(int64_t layer, std::string_view tensor) { return fmt::format("blk.{}.{}", layer, tensor); }
};

// The parts that several families read. Each adds to a config.json that has the usual keys.

// Without a pattern in the file, all layers slide but the last of every `period`.
void read_gguf_windows(GgufHeader& file, Json& config, int64_t period);
// Gives the sliding layers an unscaled RoPE of their own, whose base is `theta` unless the file has another.
void read_gguf_sliding_rope(GgufHeader& file, Json& config, double theta);
// A layer has attention if it has that block's tensors. The other layers' type is `other`.
void read_gguf_layer_types(const GgufHeader& file, Json& config, const char* other);
void read_gguf_experts(GgufHeader& file, Json& config);
void read_gguf_qwen_experts(GgufHeader& file, Json& config);

}  // namespace finetune
