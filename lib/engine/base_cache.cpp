#include "engine/base_cache.h"

#include <fmt/format.h>

#include "config/names.h"

namespace finetune {

Tensor BaseCache::take(const WeightFiles& files, const ModelSetup& setup, const AdapterLayout& adapter, bool changed) {
  std::string key;
  if (!changed && !adapter.style().changes_embeddings()) {
    const QuantizationConfig form = setup.quantization.value_or(QuantizationConfig{});
    key = fmt::format("{} {} {} {} {} {} {} {} {} {} {} {}", files.folder().string(), files.fingerprint(),
                      setup.architecture.vocabulary, c10::toString(setup.dtype), setup.embedding_dtype.has_value(),
                      form.bits, name_of(form.quant_type), form.double_quant, setup.layers.first, setup.layers.end,
                      setup.shard, setup.shards);
  }
  if (key != key_) bytes_.reset();
  key_ = key;
  return bytes_;
}

}  // namespace finetune
