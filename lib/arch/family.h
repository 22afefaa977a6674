#pragma once

#include <array>
#include <functional>
#include <map>

#include "arch/architecture.h"
#include "arch/gguf_header.h"

// A family turns config.json into an Architecture. Each has one file in arch/families, and one line in the table below.
// docs/contributing.md goes through an example.
namespace finetune {

// Each line is a model_type, and the function in arch/families that describes it.
#define FINETUNE_FAMILIES(FAMILY) \
  FAMILY(gemma2)                  \
  FAMILY(gemma3)                  \
  FAMILY(gemma3_text)             \
  FAMILY(gemma4)                  \
  FAMILY(gemma4_text)             \
  FAMILY(gemma4_unified)          \
  FAMILY(gemma4_unified_text)     \
  FAMILY(gpt_oss)                 \
  FAMILY(granite)                 \
  FAMILY(granitemoe)              \
  FAMILY(idefics3)                \
  FAMILY(lfm2)                    \
  FAMILY(llama)                   \
  FAMILY(ministral3)              \
  FAMILY(mistral)                 \
  FAMILY(mistral3)                \
  FAMILY(mixtral)                 \
  FAMILY(olmo2)                   \
  FAMILY(olmo3)                   \
  FAMILY(olmoe)                   \
  FAMILY(phi3)                    \
  FAMILY(qwen2)                   \
  FAMILY(qwen2_moe)               \
  FAMILY(qwen3)                   \
  FAMILY(qwen3_5)                 \
  FAMILY(qwen3_5_moe)             \
  FAMILY(qwen3_5_moe_text)        \
  FAMILY(qwen3_5_text)            \
  FAMILY(qwen3_moe)               \
  FAMILY(qwen3_next)              \
  FAMILY(qwen3_vl)                \
  FAMILY(qwen3_vl_moe)            \
  FAMILY(qwen3_vl_moe_text)       \
  FAMILY(qwen3_vl_text)           \
  FAMILY(smollm3)                 \
  FAMILY(smolvlm)

using Blocks = std::vector<BlockSpec>;

// How a GGUF file of the architecture GgufSpec::name gets the family's config.json. lib/gguf reads the usual keys.
struct GgufReading {
  std::string class_name;  // in Transformers. A family without one reads no GGUF file
  // Optional: the family's own keys, after the usual ones.
  void (*read)(GgufHeader& file, Json& config) = nullptr;
  // Optional: turns the names and omissions of Ollama's converter into what llama.cpp's would have written.
  void (*repair)(GgufHeader& file) = nullptr;
  std::string marker;  // of two families with one architecture, this one takes the files that have this key
  std::optional<std::string> name_in_ollama;
};

struct Family {
  const char* defaults = "{}";  // JSON: the values that Transformers gives the keys that a config.json leaves out
  GgufSpec gguf;
  GgufReading from_gguf;
  bool partial_rope = false;  // Transformers obeys partial_rotary_factor
  std::vector<std::string> layer_types = {"full_attention", "sliding_attention"};  // that config.json may list
  // Optional: turns the family's own keys into the usual ones.
  void (*rewrite)(const Fields& config, Json& values) = nullptr;
  // Optional: the sizes that the layers need besides the usual ones.
  void (*begin)(const Fields& config, Architecture& model) = nullptr;
  // The blocks of the layer `index`. `model` has its sizes by then.
  Blocks (*layer)(const Fields& config, const Architecture& model, int64_t index) = nullptr;
  // Optional: what differs from Llama outside the layers. A family that adds no RoPE here gets config.json's.
  void (*finish)(const Fields& config, Architecture& model) = nullptr;

  // A multimodal family has only its defaults and these: its decoder's model_type, from text_config; the checkpoint's
  // names; whether the outer class obeys the decoder's soft cap; and, if its tower is supported, how it sees.
  std::string (*decoder_type)(const Fields& text_config) = nullptr;
  Naming naming;
  bool caps_logits = false;
  VisionSpec (*vision)(const Fields& file, const Fields& text_config) = nullptr;
};

const std::map<std::string, Family>& all_families();

namespace families {
#define FINETUNE_DECLARE_FAMILY(type) Family type();
FINETUNE_FAMILIES(FINETUNE_DECLARE_FAMILY)
#undef FINETUNE_DECLARE_FAMILY
}  // namespace families

// The parts that families are made of. The blocks have Llama's names, and a norm on their input.

Projection joined(int64_t in, bool bias, std::vector<Module> modules);
NormSpec whole_norm(const char* name, const char* gguf_name, int64_t width);
BlockSpec mixing_block(const decltype(BlockSpec::kind)& kind, const Architecture& model, Projection in, Projection out);
BlockSpec attention_block(const Architecture& model, AttentionSpec spec, bool bias = false);
// A `width` of 0 stands for the architecture's.
BlockSpec mlp_block(const Architecture& model, kernels::Activation activation, bool bias = false, int64_t width = 0);
// A convolution's weight, as a block's vector.
Module taps_of(const Architecture& model, const char* name, const char* gguf_name, int64_t channels);
int64_t read_taps(const Fields& config, const char* key);
// Gives a layer of attention and an MLP a norm on each block's output, with the names of Gemma and OLMo.
Blocks with_output_norms(Blocks blocks, bool keeps_input_norms);
// What Gemma 2 and 3 share: a layer with norms on both sides of each block, and the scales outside the layers.
Blocks gemma_blocks(const Fields& config, const Architecture& model, const AttentionSpec& attention);
void finish_gemma(const Fields& config, Architecture& model, int64_t depth_of_27b);
// Their keys for attention's scale and the logits' cap, from a GGUF file.
void read_gemma_gguf(GgufHeader& file, Json& config, int64_t depth_of_27b, double usual_cap);
// Without pictures, Qwen3-VL's decoder is a Qwen3 of this `model_type`, for which Transformers has a class with a head.
void read_qwen3_vl_gguf(GgufHeader& file, Json& config, const char* model_type);
// A multimodal checkpoint's names, in the layout that Transformers took from LLaVA.
Naming llava_naming();
// The same, in the layout that Transformers has in memory.
Naming nested_naming(std::vector<std::string> towers);

// These are in hybrids.cpp: what Qwen3.5 and Qwen3-Next share, and one of their layers around its `second` block.
Family hybrid_qwen();
GgufReading hybrid_qwen_from_gguf(const char* class_name);
Blocks hybrid_qwen_layer(const Fields& config, const Architecture& model, int64_t index, bool grouped,
                         BlockSpec second);

// The names of a block of experts. The defaults are Qwen's.
struct ExpertNames {
  std::string block = "mlp";  // in the files. The other names lie within the block, unless this is empty
  std::string block_in_peft = "mlp";
  std::string router = "gate";
  std::string router_in_peft = "gate";
  std::array<std::string, 3> modules = {"gate_proj", "up_proj",
                                        "down_proj"};  // of each expert, in the files and in vLLM
  std::array<std::string, 2> stacks = {"experts.gate_up_proj", "experts.down_proj"};  // in files that stack the experts
};

// These three are in experts.cpp.
ExpertsSpec read_experts(const Fields& config, const char* width_key, bool renormalise);
BlockSpec experts_block(const Architecture& model, const ExpertsSpec& spec, const ExpertNames& names = {});
// The second block of a Qwen layer: experts, or an MLP in a layer that config.json makes dense.
BlockSpec qwen_feed_forward(const Fields& config, const Architecture& model, int64_t index, int64_t shared_width);

kernels::Activation read_activation(const Fields& config, const std::string& key = "hidden_act",
                                    const std::string& fallback = "silu");
// sliding_window, or 0 without that key.
int64_t read_window(const Fields& config);
// The same for a layer that slides, and 0 for any other. layer_types says which do; without that key, `slides` does.
int64_t read_window(const Fields& config, int64_t layer, const std::function<bool()>& slides);
void add_rope(const Fields& config, const RopeKeys& keys, Architecture& model);

// One layer's entry in a list.
template <typename T>
T read_for_layer(const Fields& config, const std::string& key, int64_t layer) {
  const auto values = config.get<std::vector<T>>(key);
  if (layer >= std::ssize(values)) config.fail(key, "must have an entry for every layer");
  return values[layer];
}

// For a key by which Transformers would compute something that we do not.
[[noreturn]] void refuse_key(const Fields& config, const char* key);

}  // namespace finetune
