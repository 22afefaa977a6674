#include "gguf/model.h"

#include <fmt/ranges.h>

#include <cstring>
#include <set>

#include "base/sha256.h"
#include "base/strings.h"
#include "gguf/model_config.h"
#include "kernels/packed.h"

namespace finetune {
namespace {

constexpr int64_t kMostRopePairs = 1 << 10;

std::string architecture_in(const Json& keys, const std::string& source) {
  const Json type = keys.value("general.type", Json("model"));
  const Json name = keys.value("general.architecture", Json());
  if (type == "adapter" || type == "mmproj" || type == "projector" || type == "imatrix" || name == "clip") {
    throw InputError("{}: this GGUF file is of the type `{}`, and holds no language model. Name the model's own file.",
                     source, name == "clip" ? "mmproj" : type.get<std::string>());
  }
  if (!name.is_string() || name.get_ref<const std::string&>().empty())
    throw InputError("{}: `general.architecture` is missing. Name a language model's file.", source);
  return name;
}

GgufHeader divide_keys(const std::string& source, GgufContents& contents, std::string& digest) {
  const std::string prefix = architecture_in(contents.keys, source) + ".";
  Sha256 hash;
  for (const auto& [key, value] : contents.keys.get_ref<const Json::object_t&>()) {
    if (key.starts_with(prefix)) hash.add(key).add(dump_json(value));
  }
  digest = hash.finish();
  GgufKeys(contents.keys, "prism.", source).refuse_rest();  // rotated weights. Other prefixes only describe the file
  return {source,
          {contents.keys, "general.", source},
          {contents.keys, prefix, source},
          {contents.keys, "tokenizer.", source},
          std::move(contents.tensors)};
}

// Transformers has these among its keys.
void move_rope_vectors(const std::vector<GgufPart>& parts, GgufHeader& file) {
  for (const char* name : {"rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"}) {
    const auto entry = file.tensors.extract(name);
    if (!entry) continue;
    const GgufTensor& tensor = entry.mapped();
    if (tensor.type != kGgufFloat32 || tensor.shape.size() != 1 || tensor.shape[0] > kMostRopePairs)
      throw InputError("{}: tensor {} must be a short vector in F32. Convert the model again.", file.source, name);
    std::vector<float> values(tensor.shape[0]);
    const std::string bytes = parts[tensor.part].read(tensor.offset, values.size() * sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    file.model.set(name, values);
  }
}

void check_type(const GgufHeader& file, const std::string& name, bool quantisable) {
  const GgufType type = gguf_type(file.tensors.at(name).type);
  if (type.is_plain() || (type.weights > 0 && quantisable)) return;
  std::vector<std::string> known = {"F32", "F16", "BF16"};
  for (const kernels::BlockFormat& format : kernels::kBlockFormats) {
    if (quantisable) known.emplace_back(format.name);
  }
  throw InputError(
      "{}: tensor {} has the type {}, which is not supported, only {}. Choose another quantisation, such as Q4_K_M.",
      file.source, name, type.name, join(known));
}

// Converters drop dimensions of size 1.
void check_counterpart(const GgufHeader& file, const Counterpart& counterpart) {
  const auto squeezed = [](std::vector<int64_t> shape) {
    std::erase(shape, 1);
    return shape;
  };
  for (const GgufRows& piece : counterpart.pieces) {
    const int64_t innermost = file.size_of(piece.tensor, 0);
    const std::vector<int64_t>& shape = file.tensors.at(piece.tensor).shape;
    const std::vector<int64_t> expected = counterpart.stored_shape(piece);
    if (squeezed(shape) != squeezed(expected) || (counterpart.quantisable && innermost != expected.back())) {
      throw InputError("{}: tensor {} is [{}], but the file's keys call for [{}]. Convert the model again.",
                       file.source, piece.tensor, fmt::join(shape, ", "), fmt::join(expected, ", "));
    }
    check_type(file, piece.tensor, counterpart.quantisable);
  }
}

std::map<std::string, Counterpart> match_tensors(const GgufHeader& file, const Architecture& model) {
  std::map<std::string, Counterpart> all;
  std::set<std::string> used;
  const auto add = [&](const Counterpart& counterpart) {
    check_counterpart(file, counterpart);
    for (const GgufRows& piece : counterpart.pieces) used.insert(piece.tensor);
    all[counterpart.name] = counterpart;
  };
  std::ranges::for_each(
      counterparts_outside_layers(model, model.tied_head ? std::nullopt : std::optional(model.naming.head)), add);
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    std::ranges::for_each(small_counterparts(model, layer), add);
    for (const ModulePlace& place : model.places({layer, layer + 1})) {
      add(weight_counterpart(model, place, &file.tensors));
      if (model.projection_of(place).bias) add(bias_counterpart(model, place, &file.tensors));
    }
  }
  for (const auto& [name, tensor] : file.tensors) {
    if (used.contains(name)) continue;
    throw InputError("{}: tensor {} has no place in a {} model here. Choose another base_model.", file.source, name,
                     model.gguf.name);
  }
  return all;
}

// llama.cpp's name for the mix of types, which general.file_type numbers.
std::string file_type_of(const GgufKeys& general) {
  static const std::map<Json, const char*> names = {
      {2, "Q4_0"},    {3, "Q4_1"},    {7, "Q8_0"},    {8, "Q5_0"},    {9, "Q5_1"},    {10, "Q2_K"},
      {11, "Q3_K_S"}, {12, "Q3_K_M"}, {13, "Q3_K_L"}, {14, "Q4_K_S"}, {15, "Q4_K_M"}, {16, "Q5_K_S"},
      {17, "Q5_K_M"}, {18, "Q6_K"},   {21, "Q2_K_S"}, {25, "IQ4_NL"}, {30, "IQ4_XS"}, {38, "MXFP4_MOE"}};
  const Json& number = general.peek("file_type");
  return number.is_number_integer() && names.contains(number) ? names.at(number) : "mixed";
}

Json describe_quantisation(const GgufModel& model) {
  Json modules = Json::object();
  Json reordered = Json::array();
  for (const auto& [name, counterpart] : model.counterparts) {
    const GgufType type = gguf_type(counterpart.type_in(model.header.tensors).value_or(kGgufFloat32));
    if (type.is_plain() || counterpart.expert > 0) continue;
    std::string module = name.substr(0, name.rfind('.'));
    if (counterpart.experts > 0) replace_all(module, "experts.0.", "experts.{}.");
    modules[module] = type.name;
    if (!counterpart.columns.empty()) reordered.push_back(module);
  }
  if (modules.empty()) return nullptr;
  return {{"quant_method", "gguf"},
          {"file_type", file_type_of(model.header.general)},
          {"modules", modules},
          {"reordered", reordered}};
}

}  // namespace

GgufModel::GgufModel(const std::vector<GgufPart>& parts, GgufContents contents)
    : header(divide_keys(parts.front().name, contents, digest_of_keys)) {
  const auto& [model_type, family] = family_of_gguf(header, header.general.take<std::string>("architecture"));
  move_rope_vectors(parts, header);
  config = read_gguf_config(header, model_type, family);
  counterparts = match_tensors(header, read_architecture(Fields(config, header.source), {}, {}));
  if (const Json quantisation = describe_quantisation(*this); !quantisation.is_null())
    config["quantization_config"] = quantisation;
}

}  // namespace finetune
