#include "weights/gguf_weights.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include "ops/packed.h"

namespace finetune {
namespace {

at::ScalarType scalar_type_in_gguf(uint32_t type) {
  if (type == kGgufFloat32) return at::kFloat;
  if (type == kGgufFloat16) return at::kHalf;
  return type == kGgufBFloat16 ? at::kBFloat16 : at::kByte;
}

Tensor unpacked_blocks(const Tensor& rows, uint32_t type, int64_t width) {
  if (rows.is_floating_point()) return rows.to(at::kFloat);
  const auto* block = std::ranges::find(kernels::kBlockFormats, type, &kernels::BlockFormat::ggml_type);
  Tensor values = at::empty({rows.size(0), width});
  ops::dequantise(ops::Packed{.format = {block->packing}, .columns = width, .codes = rows}, values);
  return values;
}

}  // namespace

Tensor in_gguf_order(const Tensor& values, int64_t dim, const GgufOrder& order) {
  return order.empty() ? values : values.index_select(dim, at::tensor(order));
}

GgufMapping::GgufMapping(const std::vector<fs::path>& paths) {
  for (const fs::path& path : paths) files_.emplace_back(path, std::make_shared<const MappedFile>(path));
}

std::vector<GgufPart> GgufMapping::parts() const {
  std::vector<GgufPart> all;
  all.reserve(files_.size());
  for (const auto& [path, file] : files_) all.push_back(mapped_gguf_part(path, file));
  return all;
}

bool GgufMapping::holds(const Tensor& view) const {
  return std::ranges::any_of(files_, [&](const auto& file) { return starts_within(view, file.second->bytes()); });
}

Tensor GgufMapping::stored(const GgufTensors& tensors, const Counterpart& counterpart, const GgufRows& piece) const {
  const GgufTensor& tensor = tensors.at(piece.tensor);
  const GgufType type = gguf_type(tensor.type);
  const int64_t row_bytes = counterpart.width() / type.weights * type.bytes;
  const std::shared_ptr<const MappedFile> file = files_.at(tensor.part).second;
  const char* first =
      file->bytes().data() + tensor.offset + (((counterpart.expert * piece.all) + piece.first) * row_bytes);
  return at::from_blob(
      const_cast<char*>(first), {piece.count, type.is_plain() ? counterpart.width() : row_bytes}, [file](void*) {},
      scalar_type_in_gguf(tensor.type));
}

Tensor GgufMapping::rows(const GgufTensors& tensors, const Counterpart& counterpart, bool unpacked) const {
  Tensor all;
  for (const GgufRows& piece : counterpart.pieces) {
    const Tensor view = stored(tensors, counterpart, piece);
    Tensor own = unpacked ? unpacked_blocks(view, tensors.at(piece.tensor).type, counterpart.width()) : view;
    if (!piece.order.empty()) {
      if (!all.defined()) all = own.new_empty({counterpart.shape[0], own.size(1)});
      own = all.index_copy_(0, at::tensor(piece.order), own);
    }
    if (!own.is_alias_of(view)) MappedFile::release(bytes_of(view));
    all = own;
  }
  return all;
}

Tensor GgufMapping::values(const GgufTensors& tensors, const Counterpart& counterpart) const {
  const std::optional<uint32_t> type = counterpart.type_in(tensors);
  const bool changed = counterpart.offset != 0 || counterpart.exponential;
  Tensor matrix = rows(tensors, counterpart, /*unpacked=*/changed || !type || !gguf_type(*type).is_plain());
  if (!counterpart.columns.empty()) matrix = matrix.index_select(1, at::tensor(counterpart.columns).argsort());
  if (counterpart.offset != 0) matrix = matrix - counterpart.offset;
  if (counterpart.exponential) matrix = matrix.neg().log_();
  return matrix.view(counterpart.shape);
}

GgufWeights::GgufWeights(const std::vector<fs::path>& paths)
    : files_(paths), model_(files_.parts(), read_gguf(files_.parts())) {
  model_.header.tokenizer.ignore({"*"});  // frees the vocabulary
}

Tensor GgufWeights::tensor(const std::string& name) const {
  return files_.values(model_.header.tensors, model_.counterparts.at(name));
}

std::optional<StoredBlocks> GgufWeights::blocks(const std::string& name) const {
  const auto found = model_.counterparts.find(name);
  if (found == model_.counterparts.end()) return std::nullopt;
  const Counterpart& counterpart = found->second;
  if (gguf_type(counterpart.type_in(model_.header.tensors).value_or(kGgufFloat32)).is_plain()) return std::nullopt;
  return StoredBlocks{files_.rows(model_.header.tensors, counterpart, /*unpacked=*/false),
                      counterpart.columns.empty() ? Tensor() : at::tensor(counterpart.columns).argsort()};
}

void GgufWeights::prefetch(const std::string& name) const {
  const Counterpart& counterpart = model_.counterparts.at(name);
  for (const GgufRows& piece : counterpart.pieces)
    MappedFile::prefetch(bytes_of(files_.stored(model_.header.tensors, counterpart, piece)));
}

std::vector<std::pair<std::string, std::string_view>> GgufWeights::contents() const {
  std::vector<std::pair<std::string, std::string_view>> all;
  for (const auto& [name, tensor] : model_.header.tensors) {
    const int64_t width = tensor.shape.empty() ? 1 : tensor.shape.back();
    const int64_t count = c10::multiply_integers(tensor.shape) / width;
    const Tensor whole = files_.stored(model_.header.tensors, {.shape = {count, width}}, {name, count});
    all.emplace_back(fmt::format("{} {} [{}]\n", name, tensor.type, fmt::join(tensor.shape, ",")), bytes_of(whole));
  }
  return all;
}

}  // namespace finetune
