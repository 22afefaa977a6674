#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "config/config.h"
#include "kernels/glu.h"
#include "text/new_tokens.h"

namespace finetune {

class Fields;

// How fast each pair of a head turns with position.
struct Rope {
  struct Speeds {
    std::vector<float> frequencies;  // [pairs]
    float amplitude = 1;             // of cos and sin
  };

  // Rows up to this long all turn at `usual` speeds.
  int64_t usual_length = std::numeric_limits<int64_t>::max();
  Speeds usual;
  Speeds beyond;              // longrope's, for longer rows
  double dynamic_factor = 0;  // dynamic scaling's, likewise
  double theta = 0;
  double yarn_factor = 0;  // if it is YaRN with the usual ramp, which formats can name by this and the next
  int64_t yarn_length = 0;

  int64_t pairs() const { return std::ssize(usual.frequencies); }
  Speeds speeds(int64_t row_length) const;
};

// `parameters` is config.json's rope_scaling or rope_parameters, and `theta` applies unless it has its own.
Rope read_rope(const Fields& config, const Fields& parameters, double theta, int64_t head_size, int64_t context);

// A layer's four matmuls.
enum Projection : size_t { kQkv, kOutput, kGateUp, kDown };
constexpr std::array kProjections = {kQkv, kOutput, kGateUp, kDown};

template <typename T>
using ByProjection = std::array<T, kProjections.size()>;

// A linear module as the model's files name it. One matmul joins the rows of up to three.
struct Module {
  std::string name;  // within the layer, such as "self_attn.q_proj"
  int64_t out;
  int64_t first_out;
};

struct ProjectionShape {
  int64_t in = 0;
  int64_t out = 0;
  bool bias = false;
  std::vector<Module> modules;
};

struct LayerRange {
  int64_t first = 0;
  int64_t end = 0;

  int64_t size() const { return end - first; }
};

// A module in one layer.
struct ModulePlace : Module {
  int64_t in;
  int64_t layer;
  Projection projection;
  size_t index;  // among the projection's
};

// q and k are normalised head by head, or each as a whole.
enum class QkNorms { None, ByHead, Whole };

struct LayerStyle {
  int64_t window = 0;              // 0 for none
  std::optional<size_t> rope = 0;  // which of the architecture's
};

// What one decoder layer needs to know to be any of the supported families.
struct Architecture {
  std::string family;  // config.json's model_type
  int64_t vocabulary = 0;
  int64_t stored_vocabulary = 0;  // rows of the files' embedding. Those of new tokens may lie beyond
  GrownTokenizer tokenizer;
  int64_t context = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  ByProjection<ProjectionShape> projections;
  std::vector<LayerStyle> layers;
  std::vector<Rope> ropes;

  kernels::Activation activation = kernels::Activation::Silu;
  double norm_eps = 0;
  double norm_offset = 0;     // added to every norm's weight
  bool input_norms = true;    // attention's and the MLP's inputs are normalised
  bool branch_norms = false;  // and their results, before they join the residual
  QkNorms qk_norms = QkNorms::None;
  double branch_scale = 1;  // of those results
  double attention_scale = 1;
  // q is multiplied by 1 + query_gain * log(1 + floor(position / query_period)).
  double query_gain = 0;
  int64_t query_period = 0;
  double attention_cap = 0;  // 0 for none
  double logit_cap = 0;
  double logit_scale = 1;  // never beside a cap
  double embedding_scale = 1;
  bool tied_head = false;
  bool beside_vision = false;                             // the decoder is one part of a larger checkpoint
  std::optional<QuantizationConfig> stored_quantization;  // if bitsandbytes has quantised the files

  int64_t depth() const { return std::ssize(layers); }
  int64_t layer_parameters() const;
  std::vector<ModulePlace> places(LayerRange range) const;

  // Where the decoder lies among the files' tensors, and among the modules that PEFT sees.
  std::string weight_prefix() const { return beside_vision ? "language_model.model." : "model."; }
  std::string module_prefix() const { return beside_vision ? "model.language_model." : "model."; }
  std::string weight_path(int64_t layer, const std::string& name) const;
  std::string weight_path(const ModulePlace& place) const { return weight_path(place.layer, place.name); }
  std::string module_path(const ModulePlace& place) const;
  std::string embedding_path() const { return weight_prefix() + "embed_tokens"; }
  std::string own_head_path() const { return beside_vision ? "language_model.lm_head" : "lm_head"; }
  std::string head_path() const { return tied_head ? embedding_path() : own_head_path(); }
};

// From the folder's config.json. What cannot be trained is refused by name.
Architecture read_architecture(const fs::path& folder, const ModelParameters& parameters);

// Puts the config's RoPE scaling, if it has one, into the decoder's part of a config.json.
void override_rope_scaling(const ModelParameters& parameters, Json& config);

}  // namespace finetune
