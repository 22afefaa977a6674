#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "arch/packing.h"
#include "arch/rope.h"
#include "arch/vision.h"
#include "kernels/routing.h"
#include "text/tokenizer_files.h"

// A model's description: its layers, their blocks, and the blocks' weights. A family (arch/family.h) fills this in from
// config.json. Loading, adapters, the planner and the exports read only the description, never the family's name.
namespace finetune {

// A linear layer or a norm, as the model's files and PEFT name it.
struct Module {
  std::string name;            // within the layer, such as "self_attn.q_proj"
  std::string gguf_name;       // such as "attn_q"
  int64_t out = 0;             // output features
  bool rotated = false;        // RoPE is applied to the output
  int64_t first_out = 0;       // among the outputs of the modules that run with this one
  std::string name_in_peft;    // if Transformers renames the module as it loads the files
  std::vector<int64_t> shape;  // of a block's vector in the files, if that is not [out]

  const std::string& in_peft() const { return name_in_peft.empty() ? name : name_in_peft; }
  bool operator==(const Module&) const = default;
};

// A Gate weighs a shared expert. Like a Router it is small and decides much, and so is never quantised.
enum class ModuleRole { Linear, Gate, Router, Experts };

// One projection of all the experts, which Transformers holds as one parameter, [E, out, in]. The files have either
// such a tensor, or each expert's modules, whose names have "{}" for the expert's index.
struct ExpertStack {
  int64_t experts = 0;
  std::string parameter;     // within the layer, as PEFT names it
  std::string tensor;        // within the layer, in the files. Its bias is this name and "_bias"
  bool transposed = false;   // Transformers and the files have [E, in, out]
  bool interleaved = false;  // there, and in PEFT's B, the modules' outputs alternate

  bool operator==(const ExpertStack&) const = default;
};

// One matmul, which joins up to four modules that share an input: q, k and v, for example.
struct Projection {
  int64_t in = 0;
  int64_t out = 0;
  bool bias = false;
  std::vector<Module> modules;
  bool before_mixing = false;  // runs on the whole micro-batch, before tokens mix; otherwise on chunks of tokens
  size_t site = 0;             // the index among the layer's projections. Dropout's seeds hash it
  ModuleRole role = ModuleRole::Linear;
  ExpertStack stack;  // in the role of Experts

  bool operator==(const Projection&) const = default;
};

// An RMS norm over each group of `width` channels. A module stores `width` values, which repeat over its outputs. A
// module with no name stores nothing, and has ones.
struct NormSpec {
  int64_t width = 0;
  std::vector<Module> modules;     // none: the block has no such norm
  std::string suffix = ".weight";  // of a module's tensor
  bool has_offset = true;          // the architecture's norm_offset is added to the stored values
  double factor = 1;               // and then they are multiplied by this
  double eps = 0;                  // if not the architecture's

  int64_t channels() const { return modules.empty() ? 0 : modules.back().first_out + modules.back().out; }
  bool operator==(const NormSpec&) const = default;
};

// What code outside a block must know about its kind.
struct BlockTraits {
  bool mixes_tokens;  // a token's output depends on earlier tokens. Only a layer's first block does
  bool recurrent;     // decoding advances a state, so no token may be decoded twice
};

// q and k are normalised head by head, or each as a whole. With the values, v has a norm with no weight.
enum class QkNorms { None, ByHead, ByHeadWithValues, Whole };

struct AttentionSpec {
  static constexpr BlockTraits kTraits{.mixes_tokens = true, .recurrent = false};

  int64_t window = 0;              // of sliding attention; 0 for none
  std::optional<size_t> rope = 0;  // an index into Architecture::ropes
  QkNorms qk_norms = QkNorms::None;
  double scale = 0;    // of the scores. attention_block() replaces 0 by 1 / sqrt(head_size)
  double cap = 0;      // the scores' soft cap; 0 for none
  bool sinks = false;  // each head has one more score, a stored number, whose value is zero
  bool gated = false;  // q_proj also gives each head a gate for its result

  int64_t kv_heads = 0;  // attention_block() replaces 0 by the architecture's, like the next
  int64_t head_size = 0;
  bool values_are_keys = false;  // there is no v_proj, and v starts from k_proj's result

  // A layer may give its finished k and v to later layers, which take them in place of their own.
  enum class Keys { Own, Given, Taken };
  Keys keys = Keys::Own;
  int64_t first_shared = 0;  // their first column among all that are shared

  int64_t key_value_width() const { return 2 * kv_heads * head_size; }
  bool operator==(const AttentionSpec&) const = default;
};

// The block's first vector holds the convolution's taps, and a second may hold its bias.
struct ConvolutionSpec {
  static constexpr BlockTraits kTraits{.mixes_tokens = true, .recurrent = true};

  bool operator==(const ConvolutionSpec&) const = default;
};

// The block's vectors are its convolution's taps, A_log and dt_bias. Its inner norms are those of q, k and the result.
struct DeltaRuleSpec {
  static constexpr BlockTraits kTraits{.mixes_tokens = true, .recurrent = true};

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  bool grouped = false;  // the projection's outputs go key head by key head

  bool operator==(const DeltaRuleSpec&) const = default;
};

struct LayerInputSpec {
  static constexpr BlockTraits kTraits{.mixes_tokens = false, .recurrent = false};

  kernels::Activation activation = kernels::Activation::GeluTanh;

  bool operator==(const LayerInputSpec&) const = default;
};

struct MlpSpec {
  static constexpr BlockTraits kTraits{.mixes_tokens = false, .recurrent = false};

  kernels::Activation activation = kernels::Activation::Silu;

  bool operator==(const MlpSpec&) const = default;
};

struct ExpertsSpec {
  static constexpr BlockTraits kTraits{.mixes_tokens = false, .recurrent = false};

  int64_t count = 0;
  int64_t chosen = 0;        // by each token
  int64_t width = 0;         // an expert's inner size
  int64_t shared_width = 0;  // that of an expert that takes every token; 0 for none
  bool renormalise = false;  // the chosen experts' weights add up to 1
  kernels::ExpertGlu glu;
  // The block also has an MLP, whose projections come last. Its inner norms are those of the router's input, the
  // experts' input, their result and the MLP's result. Its first vector scales each expert.
  bool beside_mlp = false;

  bool operator==(const ExpertsSpec&) const = default;
};

// Indices into BlockSpec::norms. A block's inner norms, such as those of q and k, come last.
enum BlockNorm : size_t { kInputNorm, kOutputNorm, kInnerNorms };

// One residual branch: x + output_scale * output_norm(f(input_norm(x))).
struct BlockSpec {
  std::variant<AttentionSpec, ConvolutionSpec, DeltaRuleSpec, MlpSpec, ExpertsSpec, LayerInputSpec> kind;
  std::vector<Projection> projections;  // in the order that they run; the last gives the branch
  std::vector<NormSpec> norms;
  double output_scale = 1;
  std::vector<Module> vectors;      // the block's other tensors, with `out` values each. These names are whole
  std::vector<std::string> unused;  // modules that the files may hold, and that nothing reads

  BlockTraits traits() const {
    return std::visit([](const auto& spec) { return std::decay_t<decltype(spec)>::kTraits; }, kind);
  }
  bool operator==(const BlockSpec&) const = default;
};

struct LayerSpec {
  std::vector<BlockSpec> blocks;
  std::vector<Projection> projections;  // of all the blocks, by site

  bool operator==(const LayerSpec&) const = default;
};

struct LayerRange {
  int64_t first = 0;
  int64_t end = 0;

  int64_t size() const { return end - first; }
  bool contains(int64_t layer) const { return layer >= first && layer < end; }
};

// A linear module of one layer, or of one of its experts.
struct ModulePlace : Module {
  int64_t in;
  int64_t layer;
  size_t site;   // of the module's projection
  size_t index;  // among that projection's modules, expert after expert
  ModuleRole role;
  int64_t expert;  // -1 outside the role of Experts

  bool is_quantisable() const { return role == ModuleRole::Linear || role == ModuleRole::Experts; }
};

// The decoder's prefix in a model of its own, and within a multimodal model. Transformers takes a checkpoint of the
// second kind for the first, but PEFT does not so take an adapter.
constexpr std::string_view kPlainPrefix = "model.";
constexpr std::string_view kNestedPrefix = "model.language_model.";

// How Transformers names the parts of the checkpoint.
struct Naming {
  std::string weight_prefix = "model.";  // of the decoder's tensors in the files
  std::string module_prefix = "model.";  // of the decoder's modules, as PEFT sees them
  std::string head = "lm_head";
  std::string final_norm = "norm";
  std::string classifier = "ForSequenceClassification";  // ends the class name of a model with a `score` head
  std::vector<std::string> towers;                       // modules beside the decoder, such as a vision tower
  bool peft_rewrites_targets = false;  // PEFT takes the names of an expert's modules for all the experts' parameters
  bool needs_stacks = false;           // Transformers reads the experts only from stacks, not as a module each
  bool vllm_takes_stacks = false;      // vLLM reads PEFT's adapters of the experts, rather than each expert's own
};

// How llama.cpp runs the family. The GGUF export refuses a model that llama.cpp would compute differently.
struct GgufSpec {
  enum class Head { Either, Tied, Separate };
  // What is read besides linear scaling. LongRope includes Yarn. AnyYarn is for a family whose YaRN does not round the
  // ends of its ramp, as llama.cpp does nonetheless.
  enum class Scaling { Linear, Yarn, AnyYarn, Divisors, LongRope };

  std::string name;
  bool interleaved_rope = false;  // RoPE pairs neighbouring channels, where Transformers pairs a head's halves
  bool biases = false;
  int64_t window_period = 0;  // all layers slide but the last of every so many. 0: no layer can slide
  kernels::Activation activation = kernels::Activation::Silu;
  Scaling scaling = Scaling::Yarn;
  Head head = Head::Either;
  std::string final_norm = "output_norm";
  bool multimodal_rope = false;  // RoPE has sections for a picture's rows and columns, which text does not tell apart
  bool lists_layers = false;     // keys list each layer's heads, width and window
  bool renormalises = true;      // the chosen experts' weights
  std::vector<std::pair<std::string, double>> numbers;  // keys that only this family has
  std::string unsupported;                              // a feature of this model that llama.cpp cannot follow
  // general.name, by the tokenizer's pieces, for a family where llama.cpp acts on the name.
  std::string (*model_name)(const std::vector<std::string>& pieces) = nullptr;
};

class Architecture {
 public:
  std::string family;  // the decoder's model_type, for messages
  int64_t vocabulary = 0;
  int64_t stored_vocabulary = 0;  // rows of the files' embedding. The rows of new tokens may lie beyond
  GrownTokenizer tokenizer;
  int64_t context = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t heads = 0;     // every attention block has these query heads
  int64_t kv_heads = 0;  // a block may differ in this and the next
  int64_t head_size = 0;
  std::vector<Rope> ropes;
  int64_t taps = 0;              // of every convolution
  int64_t layer_input_size = 0;  // of each layer's own input; 0 for none
  int64_t layer_input_vocabulary = 0;
  bool scales_layers = false;  // a layer's output is multiplied by the last vector of its last block

  double norm_eps = 0;
  double norm_offset = 0;  // added to every norm's weight
  double query_gain = 0;   // q is multiplied by 1 + query_gain * log(1 + floor(position / query_period))
  int64_t query_period = 0;
  double logit_cap = 0;    // 0 for none
  double logit_scale = 1;  // never beside a cap
  double embedding_scale = 1;
  bool tied_head = false;
  bool overflows_float16 = false;                         // the residual stream grows beyond float16's range
  std::optional<QuantizationConfig> stored_quantization;  // if bitsandbytes has quantised the files
  std::optional<StoredPacking> stored_packing;            // if another tool has

  std::vector<std::string> default_targets = {"q_proj", "v_proj"};  // PEFT's target_modules for the family
  Naming naming;
  GgufSpec gguf;
  std::optional<VisionSpec> vision;  // if the model takes pictures

  void add_layer(std::vector<BlockSpec> blocks);
  int64_t depth() const { return std::ssize(kind_of_layer_); }
  const LayerSpec& layer(int64_t index) const { return kinds_[kind_of(index)]; }
  // Layers of one kind have equal blocks. What is measured or checked on one layer holds for its kind alone.
  size_t kind_of(int64_t layer) const { return kind_of_layer_[layer]; }
  const std::vector<LayerSpec>& kinds() const { return kinds_; }

  // The blocks of type Spec, over all kinds of layer.
  template <typename Spec>
  std::vector<Spec> blocks_of() const {
    std::vector<Spec> found;
    for (const LayerSpec& kind : kinds_) {
      for (const BlockSpec& block : kind.blocks) {
        if (const auto* spec = std::get_if<Spec>(&block.kind)) found.push_back(*spec);
      }
    }
    return found;
  }
  // Null in a recurrent layer.
  const AttentionSpec* attention(int64_t index) const {
    return std::get_if<AttentionSpec>(&layer(index).blocks[0].kind);
  }
  int64_t shared_key_width() const;  // of all the keys and values that layers share
  bool is_recurrent() const;
  // The same in every layer that has experts. A dense model's count is 0.
  ExpertsSpec experts() const;
  std::vector<Projection> projections() const;  // over all kinds of layer
  int64_t parameters_in_layers() const { return count_parameters(experts().count); }
  int64_t active_parameters_in_layers() const { return count_parameters(experts().chosen); }  // for one token
  const Projection& projection_of(const ModulePlace& place) const { return layer(place.layer).projections[place.site]; }
  bool comes_quantised() const { return stored_quantization || stored_packing; }
  // The format in which a run holds the module, if that is a packed one.
  std::optional<kernels::PackedFormat> packing_of(const ModulePlace& place) const;
  std::vector<ModulePlace> places(LayerRange range) const;
  std::vector<ModulePlace> places() const { return places({0, depth()}); }

  // Paths among the files' tensors, without ".weight"; but module_path is among the modules that PEFT sees.
  std::string weight_path(int64_t layer, const std::string& name) const;
  std::string weight_path(const ModulePlace& place) const { return weight_path(place.layer, place.name); }
  std::string path_of_all_experts(const ModulePlace& place) const;  // with "{}" for the index, if the place has one
  std::string module_path(int64_t layer, const std::string& name) const;
  Architecture with_module_prefix(std::string_view prefix) const;
  std::string embedding_path() const { return naming.weight_prefix + "embed_tokens"; }
  std::string final_norm_path() const { return naming.weight_prefix + naming.final_norm; }
  // The three tensors that the layers' own inputs are made from.
  std::string layer_input_table_path() const { return naming.weight_prefix + "embed_tokens_per_layer"; }
  std::string layer_input_projection_path() const { return naming.weight_prefix + "per_layer_model_projection"; }
  std::string layer_input_norm_path() const { return naming.weight_prefix + "per_layer_projection_norm"; }
  std::string head_path() const { return tied_head ? embedding_path() : naming.head; }

 private:
  int64_t count_parameters(int64_t experts) const;

  std::vector<LayerSpec> kinds_;
  std::vector<size_t> kind_of_layer_;
};

// From the folder's config.json. A model that cannot be trained is an InputError that names the reason.
Architecture read_architecture(const fs::path& folder, const ModelParameters& parameters);
// From such a file's keys. The tokenizer in `folder` is read only for new tokens.
Architecture read_architecture(const Fields& file, const fs::path& folder, const ModelParameters& parameters);

}  // namespace finetune
