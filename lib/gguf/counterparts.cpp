#include "gguf/counterparts.h"

#include <algorithm>
#include <numeric>

namespace finetune {
namespace {

// Tensors in which a converter may join modules of one projection, in their order there.
const std::map<std::string, std::vector<std::string>> kJointTensors = {
    {"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
    {"ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}},
    {"attn_qkv_gate", {"attn_qkv", "attn_gate"}},
    {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}}};

// llama.cpp's RoPE may pair neighbouring channels, where Transformers pairs a head's halves.
GgufOrder with_pairs_together(int64_t count, int64_t head_size) {
  GgufOrder order(count);
  for (int64_t i = 0; i < count; ++i) order[i] = i - (i % head_size) + (i % head_size / 2) + (i % 2 * (head_size / 2));
  return order;
}

// In a layer of the delta rule, Transformers has a key head's value heads together, and llama.cpp has head m of key
// head c at m * key_heads + c. The value heads end the `count` entries, with one entry each or a whole head's.
GgufOrder with_value_heads_apart(int64_t count, const LayerSpec& layer) {
  const auto* rule = std::get_if<DeltaRuleSpec>(&layer.blocks[0].kind);
  if (rule == nullptr || rule->grouped || rule->value_heads == rule->key_heads) return {};
  const int64_t size = count == rule->value_heads ? 1 : rule->value_size;
  const int64_t first = count - (rule->value_heads * size);
  GgufOrder order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t head = 0; head < rule->value_heads; ++head) {
    const int64_t own = (head % rule->key_heads * (rule->value_heads / rule->key_heads)) + (head / rule->key_heads);
    std::iota(order.begin() + first + (head * size), order.begin() + first + ((head + 1) * size), first + (own * size));
  }
  return order;
}

// Transformers has q, k, v and z key head by key head. The first tensor has all of q, of k and of v; the second, of z.
std::vector<GgufRows> ungrouped(const DeltaRuleSpec& rule, const std::string& first, const std::string& second) {
  const int64_t values = rule.value_heads / rule.key_heads * rule.value_size;
  std::vector<GgufRows> pieces = {{first}, {second}};
  int64_t start = 0;  // within a key head's rows
  for (const auto& [size, piece] : {std::pair{rule.key_size, 0}, {rule.key_size, 0}, {values, 0}, {values, 1}}) {
    for (int64_t i = 0; i < rule.key_heads * size; ++i)
      pieces[piece].order.push_back((i / size * 2 * (rule.key_size + values)) + start + (i % size));
    start += size;
  }
  for (GgufRows& piece : pieces) piece.count = piece.all = std::ssize(piece.order);
  return pieces;
}

std::vector<GgufRows> rows_of_module(const Architecture& model, const ModulePlace& place, const char* suffix,
                                     const GgufTensors* file) {
  const auto tensor = [&](const std::string& name) { return GgufHeader::name_of(place.layer, name + suffix); };
  const LayerSpec& layer = model.layer(place.layer);
  GgufRows rows{tensor(place.gguf_name), place.out};
  if (place.rotated && model.gguf.interleaved_rope) {
    rows.order = with_pairs_together(place.out, model.head_size);
  } else if (place.site == 0) {
    rows.order = with_value_heads_apart(place.out, layer);
  }
  if (file == nullptr || file->contains(rows.tensor)) return {rows};

  const Projection& projection = model.projection_of(place);
  const auto* rule = std::get_if<DeltaRuleSpec>(&layer.blocks[0].kind);
  if (rule != nullptr && place.gguf_name == "ssm_in") return ungrouped(*rule, tensor("attn_qkv"), tensor("attn_gate"));
  for (const auto& [joint, members] : kJointTensors) {
    if (std::ranges::count(members, place.gguf_name) == 0 || !file->contains(tensor(joint))) continue;
    if (projection.stack.interleaved) break;  // the order of the rows is not known
    rows.tensor = tensor(joint);
    rows.all = 0;
    for (const Module& module : projection.modules) {
      if (module.gguf_name == place.gguf_name) rows.first = rows.all;
      if (std::ranges::count(members, module.gguf_name) > 0) rows.all += module.out;
    }
  }
  return {rows};
}

Counterpart module_counterpart(const Architecture& model, const ModulePlace& place, const char* suffix,
                               std::vector<int64_t> shape, const GgufTensors* file) {
  return {.name = model.weight_path(place) + suffix,
          .shape = std::move(shape),
          .pieces = rows_of_module(model, place, suffix, file),
          .expert = std::max<int64_t>(place.expert, 0),
          .experts = model.projection_of(place).stack.experts};
}

Counterpart whole_counterpart(const std::string& name, const std::string& tensor, std::vector<int64_t> shape,
                              double offset = 0) {
  const int64_t rows = shape[0];
  return {.name = name, .shape = std::move(shape), .pieces = {{tensor, rows}}, .offset = offset};
}

}  // namespace

int64_t Counterpart::width() const { return std::accumulate(shape.begin() + 1, shape.end(), 1L, std::multiplies()); }

std::vector<int64_t> Counterpart::stored_shape(const GgufRows& piece) const {
  std::vector<int64_t> stored = {piece.all};
  if (experts > 0) stored.insert(stored.begin(), experts);
  if (shape.size() > 1) stored.push_back(width());
  return stored;
}

std::optional<uint32_t> Counterpart::type_in(const GgufTensors& file) const {
  const uint32_t first = file.at(pieces.front().tensor).type;
  return first == file.at(pieces.back().tensor).type ? std::optional(first) : std::nullopt;
}

Counterpart weight_counterpart(const Architecture& model, const ModulePlace& place, const GgufTensors* file) {
  Counterpart weight = module_counterpart(model, place, ".weight", {place.out, place.in}, file);
  if (place.site == 1) weight.columns = with_value_heads_apart(place.in, model.layer(place.layer));
  weight.quantisable = true;
  return weight;
}

Counterpart bias_counterpart(const Architecture& model, const ModulePlace& place, const GgufTensors* file) {
  return module_counterpart(model, place, ".bias", {place.out}, file);
}

Counterpart embedding_counterpart(const Architecture& model, const std::string& name, bool of_head) {
  Counterpart matrix =
      whole_counterpart(name, of_head ? "output.weight" : "token_embd.weight", {model.vocabulary, model.hidden});
  matrix.quantisable = true;
  return matrix;
}

std::vector<Counterpart> counterparts_outside_layers(const Architecture& model,
                                                     const std::optional<std::string>& head) {
  std::vector all = {embedding_counterpart(model, model.embedding_path() + ".weight", /*of_head=*/false)};
  const auto add = [&](const std::string& module, const std::string& tensor, const std::vector<int64_t>& shape) {
    const bool is_norm = shape.size() == 1;
    all.push_back(whole_counterpart(module + ".weight", tensor + ".weight", shape, is_norm ? model.norm_offset : 0));
    all.back().quantisable = !is_norm;
  };
  add(model.final_norm_path(), model.gguf.final_norm, {model.hidden});
  if (head) all.push_back(embedding_counterpart(model, *head + ".weight", /*of_head=*/true));
  if (const int64_t size = model.layer_input_size; size > 0) {
    add(model.layer_input_table_path(), "per_layer_token_embd", {model.vocabulary, model.depth() * size});
    add(model.layer_input_projection_path(), "per_layer_model_proj", {model.depth() * size, model.hidden});
    add(model.layer_input_norm_path(), "per_layer_proj_norm", {size});
  }
  return all;
}

std::vector<Counterpart> small_counterparts(const Architecture& model, int64_t layer) {
  std::vector<Counterpart> all;
  const auto add = [&](const Module& module, const std::string& suffix, std::vector<int64_t> shape, double offset) {
    all.push_back(whole_counterpart(model.weight_path(layer, module.name + suffix),
                                    GgufHeader::name_of(layer, module.gguf_name + suffix), std::move(shape), offset));
  };
  for (const BlockSpec& block : model.layer(layer).blocks) {
    for (const NormSpec& norm : block.norms) {
      for (const Module& module : norm.modules) {
        if (!module.name.empty()) add(module, norm.suffix, {norm.width}, norm.has_offset ? model.norm_offset : 0);
      }
    }
    for (const Module& vector : block.vectors) {
      add(vector, "", vector.shape.empty() ? std::vector{vector.out} : vector.shape, 0);
      if (!std::holds_alternative<DeltaRuleSpec>(block.kind)) continue;
      all.back().pieces[0].order = with_value_heads_apart(all.back().shape[0], model.layer(layer));
      all.back().exponential = vector.name.ends_with("A_log");
    }
  }
  return all;
}

}  // namespace finetune
