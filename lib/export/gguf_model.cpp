#include "export/gguf_model.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "data/encode/prompts.h"
#include "text/tokenizer.h"
#include "text/vocabulary.h"

namespace finetune {
namespace {

// llama.cpp knows each way to split a text by a name.
std::string splitter_name(const Vocabulary& vocabulary, const fs::path& folder) {
  if (!vocabulary.byte_level) return "default";
  const auto words_with = [](const std::string& numbers) {
    return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)" + numbers +
           R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  };
  const std::string splits = join(vocabulary.splits, ",");
  if (splits == words_with(R"(\p{N}{1,3})")) return "llama-bpe";
  if (splits == words_with(R"(\p{N})")) return "qwen2";
  if (splits == "Digits,ByteLevel") return "smollm";
  if (splits == "ByteLevel") return "gpt-2";
  throw ConfigError(
      "--format: the tokenizer in {} splits text in a way that has no GGUF name here. Export the model as "
      "`merged`, and run llama.cpp's convert_hf_to_gguf.py on that.",
      folder.string());
}

const std::map<std::string, std::string>& layer_names() {
  static const std::map<std::string, std::string> names = {
      {"input_layernorm", "attn_norm"},    {"post_attention_layernorm", "ffn_norm"},
      {"self_attn.q_proj", "attn_q"},      {"self_attn.k_proj", "attn_k"},
      {"self_attn.v_proj", "attn_v"},      {"self_attn.o_proj", "attn_output"},
      {"self_attn.q_norm", "attn_q_norm"}, {"self_attn.k_norm", "attn_k_norm"},
      {"mlp.gate_proj", "ffn_gate"},       {"mlp.up_proj", "ffn_up"},
      {"mlp.down_proj", "ffn_down"}};
  return names;
}

std::string architecture_name(const Architecture& model) {
  const bool plain = model.activation == kernels::Activation::Silu && 2 * model.ropes[0].pairs() == model.head_size;
  if (plain && (model.family == "llama" || model.family == "mistral")) return "llama";
  if (plain && (model.family == "qwen2" || model.family == "qwen3")) return model.family;
  throw ConfigError(
      "--format: GGUF is written for plain Llama, Mistral and Qwen models, and this is a {}. Export it as "
      "`merged`, and run llama.cpp's convert_hf_to_gguf.py on that.",
      model.family);
}

// llama.cpp turns a Llama head's neighbours together, where Transformers turns its halves.
Tensor in_llama_cpp_order(const Tensor& rows, const std::string& module, const Architecture& model) {
  const bool turned = module == "self_attn.q_proj" || module == "self_attn.k_proj";
  if (!turned || architecture_name(model) != "llama") return rows;
  return rows.unflatten(0, {-1, 2, model.head_size / 2}).transpose(1, 2).reshape(rows.sizes());
}

// llama.cpp has no sliding window for these families, and no scaling that goes by a row's length.
int64_t faithful_context(const Architecture& model, const Config& config) {
  const int64_t whole = config.stretched(model.context);
  int64_t context = std::min(whole, model.ropes[0].usual_length);
  for (const LayerStyle& layer : model.layers) context = std::min(context, layer.window > 0 ? layer.window : context);
  if (context < whole)
    log::note("llama.cpp follows this model for {} tokens only, so that is the file's context.", context);
  return context;
}

// Any fixed scaling is a divisor for each frequency, and an amplitude. llama.cpp reads divisors for Llama alone.
void add_rope(GgufFile& file, const Architecture& model) {
  const std::string prefix = architecture_name(model) + ".rope.";
  const Rope& rope = model.ropes[0];
  file.set(prefix + "freq_base", static_cast<float>(rope.theta));
  file.set(prefix + "dimension_count", static_cast<uint32_t>(model.head_size));
  std::vector<float> divisors;
  for (int64_t pair = 0; pair < rope.pairs(); ++pair) {
    const double unscaled = std::pow(rope.theta, -static_cast<double>(pair) / static_cast<double>(rope.pairs()));
    divisors.push_back(static_cast<float>(unscaled / rope.usual.frequencies[pair]));
  }
  const auto [least, most] = std::ranges::minmax(divisors);
  if (rope.usual.amplitude == 1 && most < least * 1.0001) {
    if (most < 1.0001) return;
    file.set<std::string>(prefix + "scaling.type", "linear");
    file.set(prefix + "scaling.factor", divisors[0]);
  } else if (architecture_name(model) == "llama") {
    file.add("rope_freqs.weight", {rope.pairs()}, StoredType::Float32, [divisors] { return at::tensor(divisors); });
    file.set(prefix + "scaling.attn_factor", rope.usual.amplitude);
  } else {
    throw ConfigError(
        "--format: this model's RoPE scaling cannot be written as GGUF. Export it as `merged`, and run "
        "llama.cpp's convert_hf_to_gguf.py on that.");
  }
}

void add_shape(GgufFile& file, const Architecture& model, const Config& config) {
  const std::string name = architecture_name(model);
  for (const auto& [key, value] : {std::pair{"vocab_size", model.vocabulary},
                                   {"context_length", faithful_context(model, config)},
                                   {"embedding_length", model.hidden},
                                   {"block_count", model.depth()},
                                   {"feed_forward_length", model.projections[kDown].in},
                                   {"attention.head_count", model.heads},
                                   {"attention.head_count_kv", model.kv_heads},
                                   {"attention.key_length", model.head_size},
                                   {"attention.value_length", model.head_size}}) {
    file.set(name + "." + key, static_cast<uint32_t>(value));
  }
  file.set(name + ".attention.layer_norm_rms_epsilon", static_cast<float>(model.norm_eps));
  add_rope(file, model);
}

void add_tensors(GgufFile& file, MergedWeights& weights, StoredType type) {
  const Architecture& model = weights.architecture();
  const auto add = [&](const std::string& name, const std::string& source, const std::vector<int64_t>& shape,
                       const std::string& module) {
    file.add(name, shape, type, [&weights, source, module] {
      return in_llama_cpp_order(weights.read(source), module, weights.architecture());
    });
  };
  add("token_embd.weight", model.embedding_path() + ".weight", {model.vocabulary, model.hidden}, "");
  add("output_norm.weight", model.weight_prefix() + "norm.weight", {model.hidden}, "");
  if (!weights.tied()) add("output.weight", model.own_head_path() + ".weight", {model.vocabulary, model.hidden}, "");
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    for (const auto& [module, name] : layer_names()) {
      for (const char* kind : {".weight", ".bias"}) {
        const std::string source = model.weight_path(layer, module + kind);
        if (!weights.files().has(source)) continue;
        const std::optional<ModulePlace> place = weights.place_of(source);
        add(fmt::format("blk.{}.{}{}", layer, name, kind), source,
            place ? std::vector{place->out, place->in} : weights.files().tensor(source).sizes().vec(), module);
      }
    }
  }
}

}  // namespace

void add_tokenizer(GgufFile& file, const TrainedRun& run) {
  const ModelText text = run.text();
  const Prompter prompter(run.config(), text);
  const TokenIds around_nothing = prompter.tokenizer().encode("", Tokenizer::Specials::Add);
  Vocabulary vocabulary = read_vocabulary(text.folder, text.vocabulary_size);
  const auto set = [&](const char* key, const auto& value) { file.set(std::string("tokenizer.ggml.") + key, value); };

  set("model", std::string(vocabulary.byte_level ? "gpt2" : "llama"));
  set("pre", splitter_name(vocabulary, text.folder));
  set("tokens", vocabulary.pieces);
  std::vector<int32_t> kinds;
  for (const Vocabulary::Kind kind : vocabulary.kinds) kinds.push_back(static_cast<int32_t>(kind));
  set("token_type", kinds);
  if (vocabulary.byte_level) {
    set("merges", vocabulary.merges);
  } else {
    set("scores", vocabulary.scores);
    set("add_space_prefix", vocabulary.adds_space);
  }

  // The first stop token is the one that training put after each answer.
  const TokenIds stop_ids = prompter.stop_ids();
  const bool adds_bos = !around_nothing.empty();
  if (adds_bos) vocabulary.named_ids["bos_token"] = around_nothing.front();
  if (const auto eos = prompter.tokenizer().eos_id()) vocabulary.named_ids["eos_token"] = *eos;
  set("add_bos_token", adds_bos);
  set("add_eos_token", around_nothing.size() > 1);
  for (const auto& [name, key] : {std::pair{"bos_token", "bos_token_id"},
                                  {"eos_token", "eos_token_id"},
                                  {"unk_token", "unknown_token_id"},
                                  {"pad_token", "padding_token_id"}}) {
    if (vocabulary.named_ids.contains(name)) set(key, static_cast<uint32_t>(vocabulary.named_ids[name]));
  }
  if (!stop_ids.empty()) set("eot_token_id", static_cast<uint32_t>(stop_ids.front()));

  const auto& chat = run.config().prompt.chat;
  if (chat && chat->template_file) vocabulary.chat_template = read_file(*chat->template_file);
  if (vocabulary.chat_template) file.set("tokenizer.chat_template", *vocabulary.chat_template);
}

void write_gguf_model(const fs::path& path, MergedWeights& weights, const TrainedRun& run, StoredType type) {
  constexpr std::array<uint32_t, 4> kFileTypes = {0, 1, 32, 7};  // by StoredType
  const Architecture& model = weights.architecture();
  GgufFile file;
  file.set("general.architecture", architecture_name(model));
  file.set<std::string>("general.type", "model");
  file.set("general.name", fs::path(run.config().base_model).filename().string());
  file.set("general.file_type", kFileTypes.at(static_cast<size_t>(type)));
  file.set<uint32_t>("general.quantization_version", 2);
  add_shape(file, model, run.config());
  add_tokenizer(file, run);
  add_tensors(file, weights, type);
  file.write(path);
}

// Each module's scale goes into its B. An alpha of 0 then tells llama.cpp to scale no further.
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter,
                        StoredType type) {
  const AdapterStyle& style = adapter.layout->style();
  if (style.dora || style.embedding || style.head) {
    throw ConfigError(
        "--format: llama.cpp's adapters hold neither DoRA nor modules_to_save. Pass --format gguf to merge them in.");
  }
  GgufFile file;
  file.set("general.architecture", architecture_name(model));
  file.set<std::string>("general.type", "adapter");
  file.set<std::string>("adapter.type", "lora");
  file.set("adapter.lora.alpha", 0.0F);
  for (const ModulePlace& place : model.places({0, model.depth()})) {
    const std::optional<ops::LoraModule> module = adapter.module(place);
    if (!module) continue;
    const std::string name = fmt::format("blk.{}.{}.weight.lora_", place.layer, layer_names().at(place.name));
    file.add(name + "a", module->a.sizes().vec(), type, [a = module->a] { return a; });
    file.add(name + "b", module->b.sizes().vec(), type,
             [&model, lora = *module, place] { return in_llama_cpp_order(lora.b * lora.scale, place.name, model); });
  }
  file.write(path);
}

}  // namespace finetune
