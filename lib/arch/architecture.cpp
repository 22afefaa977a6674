#include "arch/architecture.h"

#include <algorithm>

#include "arch/family.h"
#include "base/log.h"
#include "base/strings.h"

namespace finetune {
namespace {

void read_stored_quantization(const Fields& file, Architecture& model) {
  if (!file.has("quantization_config")) return;
  const Fields stored = file.object("quantization_config");
  if (stored.get<std::string>("quant_method", "bitsandbytes") != "bitsandbytes") {
    model.stored_packing = read_packing(stored);
    return;
  }
  const auto loads_in = [&](const std::string& key) {
    return stored.get<bool>(key, stored.get<bool>("_" + key, false));
  };
  if (loads_in("load_in_4bit") == loads_in("load_in_8bit"))
    stored.fail("load_in_4bit", "must differ from load_in_8bit");
  model.stored_quantization = {
      loads_in("load_in_4bit") ? 4 : 8,
      stored.get<std::string>("bnb_4bit_quant_type", "fp4") == "nf4" ? QuantType::Nf4 : QuantType::Fp4,
      stored.get<bool>("bnb_4bit_use_double_quant", false), Precision::Auto};
}

const Family& find_decoder(const std::string& type, const std::string& source) {
  const auto found = all_families().find(type);
  if (found != all_families().end() && found->second.layer != nullptr) return found->second;
  std::vector<std::string> names;
  for (const auto& [name, family] : all_families()) names.push_back(name);
  throw InputError("{}: model_type `{}` is not supported. Choose a base_model of one of these types: {}.", source, type,
                   join(names));
}

// Removes a key that Transformers ignores in this family and obeys in others.
void drop_ignored_key(Json& object, const char* key, const Json& neutral, const std::string& source) {
  if (!object.contains(key) || object[key].is_null() || object[key] == neutral) return;
  log::note("{}: `{}` has no effect on this type of model, as in Transformers.", source, key);
  object.erase(key);
}

// The decoder's keys, over the family's defaults.
Json complete_config(const Fields& text, const Family& family, const ModelParameters& parameters) {
  Json values = Json::parse(family.defaults);
  values.update(text.json());
  if (family.rewrite != nullptr) family.rewrite({values, text.source()}, values);
  override_rope_scaling(parameters, values);
  if (family.partial_rope) return values;
  drop_ignored_key(values, "partial_rotary_factor", 1, text.source());
  for (const char* rope : {"rope_parameters", "rope_scaling"}) {
    if (values.contains(rope)) drop_ignored_key(values[rope], "partial_rotary_factor", 1, text.source());
  }
  return values;
}

// The keys that mean the same in every family.
void read_common_keys(const Fields& config, const Family& family, Architecture& model) {
  if (!config.get<bool>("is_causal", true)) refuse_key(config, "is_causal");
  if (!config.get<Json>("per_layer_config", Json()).empty()) refuse_key(config, "per_layer_config");
  for (const std::string& type : config.get<std::vector<std::string>>("layer_types", std::vector<std::string>())) {
    if (std::ranges::count(family.layer_types, type) == 0) refuse_key(config, "layer_types");
  }
  model.stored_vocabulary = config.count("vocab_size");
  model.vocabulary = model.tokenizer.vocabulary(model.stored_vocabulary);
  model.context = config.count("max_position_embeddings", std::nullopt, 1 << 30);
  model.hidden = config.count("hidden_size", std::nullopt, 1 << 16);
  model.heads = config.count("num_attention_heads", std::nullopt, 1 << 10);
  model.kv_heads = config.count("num_key_value_heads", model.heads);
  model.head_size = config.count("head_dim", model.hidden / model.heads, 1 << 10);
  if (model.heads % model.kv_heads != 0) config.fail("num_key_value_heads", "must divide num_attention_heads");
  model.intermediate = config.count("intermediate_size", std::nullopt, 1 << 17);
  model.norm_eps = config.positive("rms_norm_eps", 1e-6);
  model.tied_head = config.get<bool>("tie_word_embeddings", false);
  for (const char* dropout : {"attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise"}) {
    if (config.get<double>(dropout, 0) > 0)
      log::note("{}: `{}` is not applied to the frozen base.", config.source(), dropout);
  }
}

}  // namespace

void Architecture::add_layer(std::vector<BlockSpec> blocks) {
  LayerSpec layer{std::move(blocks)};
  for (BlockSpec& block : layer.blocks) {
    ensure(block.traits().mixes_tokens == (&block == &layer.blocks.front()),
           "a layer's first block alone mixes tokens");
    for (Projection& projection : block.projections) {
      projection.site = layer.projections.size();
      layer.projections.push_back(projection);
    }
  }
  kind_of_layer_.push_back(std::ranges::find(kinds_, layer) - kinds_.begin());
  if (kind_of_layer_.back() == kinds_.size()) kinds_.push_back(std::move(layer));
}

bool Architecture::is_recurrent() const {
  return std::ranges::any_of(kinds_, [](const LayerSpec& kind) { return kind.blocks[0].traits().recurrent; });
}

int64_t Architecture::shared_key_width() const {
  int64_t width = 0;
  for (const AttentionSpec& spec : blocks_of<AttentionSpec>()) {
    if (spec.keys == AttentionSpec::Keys::Given) width = std::max(width, spec.first_shared + spec.key_value_width());
  }
  return width;
}

std::vector<Projection> Architecture::projections() const {
  std::vector<Projection> all;
  for (const LayerSpec& kind : kinds_) all.insert(all.end(), kind.projections.begin(), kind.projections.end());
  return all;
}

ExpertsSpec Architecture::experts() const {
  const std::vector<ExpertsSpec> all = blocks_of<ExpertsSpec>();
  return all.empty() ? ExpertsSpec{} : all.front();
}

int64_t Architecture::count_parameters(int64_t experts) const {
  int64_t count = 0;
  for (const size_t kind : kind_of_layer_) {
    for (const Projection& projection : kinds_[kind].projections)
      count += projection.in * projection.out * (projection.role == ModuleRole::Experts ? experts : 1);
  }
  return count;
}

std::vector<ModulePlace> Architecture::places(LayerRange range) const {
  std::vector<ModulePlace> all;
  for (int64_t index = range.first; index < range.end; ++index) {
    for (const Projection& projection : layer(index).projections) {
      size_t count = 0;
      for (int64_t expert = projection.stack.experts > 0 ? 0 : -1; expert < projection.stack.experts; ++expert) {
        for (const Module& module : projection.modules) {
          all.push_back({module, projection.in, index, projection.site, count++, projection.role, expert});
          if (expert >= 0) replace_all(all.back().name, "{}", std::to_string(expert));
        }
      }
    }
  }
  return all;
}

std::string Architecture::weight_path(int64_t layer, const std::string& name) const {
  return fmt::format("{}layers.{}.{}", naming.weight_prefix, layer, name);
}

std::string Architecture::path_of_all_experts(const ModulePlace& place) const {
  const std::vector<Module>& modules = projection_of(place).modules;
  return weight_path(place.layer, modules[place.index % modules.size()].name);
}

std::optional<kernels::PackedFormat> Architecture::packing_of(const ModulePlace& place) const {
  if (!stored_packing || !place.is_quantisable()) return std::nullopt;
  const auto found = stored_packing->modules.find(path_of_all_experts(place));
  return found != stored_packing->modules.end() ? std::optional(found->second) : std::nullopt;
}

std::string Architecture::module_path(int64_t layer, const std::string& name) const {
  return fmt::format("{}layers.{}.{}", naming.module_prefix, layer, name);
}

Architecture Architecture::with_module_prefix(std::string_view prefix) const {
  Architecture renamed = *this;
  renamed.naming.module_prefix = prefix;
  return renamed;
}

Architecture read_architecture(const fs::path& folder, const ModelParameters& parameters) {
  const fs::path path = folder / "config.json";
  return read_architecture(Fields(read_json(path), path.string()), folder, parameters);
}

Architecture read_architecture(const Fields& file, const fs::path& folder, const ModelParameters& parameters) {
  Architecture model;
  model.family = file.get<std::string>("model_type");
  const auto named = all_families().find(model.family);
  const bool multimodal = named != all_families().end() && named->second.decoder_type != nullptr;
  const Fields text = multimodal ? file.object("text_config") : file;
  if (multimodal) model.family = named->second.decoder_type(text);
  const Family& family = find_decoder(model.family, file.source());

  model.tokenizer = add_special_tokens(folder, parameters.new_tokens);
  read_stored_quantization(file, model);
  model.gguf = family.gguf;
  Json values = complete_config(text, family, parameters);
  if (multimodal) {  // the outer class computes the logits
    const Family& outer = named->second;
    if (!outer.caps_logits) drop_ignored_key(values, "final_logit_softcapping", 0, text.source());
    const bool usually = Json::parse(outer.defaults).value("tie_word_embeddings", true);
    values["tie_word_embeddings"] =
        file.get<bool>("tie_word_embeddings", text.get<bool>("tie_word_embeddings", usually));
  }
  const Fields config(values, text.source());
  read_common_keys(config, family, model);
  if (family.begin != nullptr) family.begin(config, model);
  const int64_t depth = config.count("num_hidden_layers", std::nullopt, 1 << 10);
  for (int64_t index = 0; index < depth; ++index) model.add_layer(family.layer(config, model, index));
  if (family.finish != nullptr) family.finish(config, model);
  if (model.ropes.empty()) add_rope(config, find_rope_keys(config), model);
  if (!multimodal) return model;

  model.naming = named->second.naming;
  if (named->second.vision != nullptr && file.has("vision_config")) {
    model.vision = named->second.vision(file, config);
    model.vision->file = file;
  }
  return model;
}

}  // namespace finetune
