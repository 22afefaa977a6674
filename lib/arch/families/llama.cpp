#include "arch/family.h"

namespace finetune::families {
namespace {

// The first conversions of Llama 3 do not name its pre-tokenizer.
void name_llama3_splitter(GgufHeader& file) {
  constexpr size_t kEndOfTurn = 128009;
  const Json& tokens = file.tokenizer.peek("ggml.tokens");
  if (tokens.is_array() && tokens.size() > kEndOfTurn && tokens[kEndOfTurn] == "<|eot_id|>")
    file.assume_splitter("llama-bpe");
}

}  // namespace

// Llama 2 and 3, and models in their form, such as SmolLM2 and TinyLlama.
Family llama() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 2048})";
  family.gguf = {.name = "llama", .interleaved_rope = true, .biases = true, .scaling = GgufSpec::Scaling::Divisors};
  family.from_gguf = {.class_name = "LlamaForCausalLM", .repair = name_llama3_splitter};
  family.layer = [](const Fields& config, const Architecture& model, int64_t /*index*/) -> Blocks {
    return {attention_block(model, {}, config.get<bool>("attention_bias", false)),
            mlp_block(model, read_activation(config), config.get<bool>("mlp_bias", false))};
  };
  return family;
}

}  // namespace finetune::families
