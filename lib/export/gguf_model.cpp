#include "export/gguf_model.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "base/log.h"
#include "base/strings.h"
#include "export/gguf_file.h"
#include "text/tokenizer.h"
#include "text/vocabulary.h"

namespace finetune {
namespace {

[[noreturn]] void refuse_gguf(const Architecture& model, std::string_view feature) {
  throw ConfigError("--format: llama.cpp's {} cannot follow this model's {}. Export it as `merged`.", model.gguf.name,
                    feature);
}

// Sets the keys that begin with the architecture's name.
struct ArchitectureKeys {
  GgufFile& file;
  std::string prefix;

  void count(const std::string& key, int64_t value) const { file.set(prefix + key, static_cast<uint32_t>(value)); }
  void number(const std::string& key, double value) const { file.set(prefix + key, static_cast<float>(value)); }
  void text(const std::string& key, const std::string& value) const { file.set(prefix + key, value); }
};

// Refuses a model that differs from its family's published models in something that llama.cpp has no key for.
void check_fixed_parts(const Architecture& model) {
  const GgufSpec& gguf = model.gguf;
  for (const MlpSpec& mlp : model.blocks_of<MlpSpec>()) {
    if (mlp.activation != gguf.activation) refuse_gguf(model, "activation");
  }
  if (const ExpertsSpec experts = model.experts(); experts.count > 0) {
    if (!experts.glu.clamped && experts.glu.activation != gguf.activation) refuse_gguf(model, "activation");
    if (experts.renormalise != gguf.renormalises) refuse_gguf(model, "norm_topk_prob");
    if (!model.blocks_of<MlpSpec>().empty()) refuse_gguf(model, "layers without experts");
  }
  if (!gguf.biases && std::ranges::any_of(model.projections(), &Projection::bias)) refuse_gguf(model, "biases");
  if (!gguf.unsupported.empty()) refuse_gguf(model, gguf.unsupported);
  for (int64_t layer = 0; layer < model.depth() && gguf.window_period > 0; ++layer) {
    if ((model.attention(layer).window > 0) != ((layer + 1) % gguf.window_period != 0))
      refuse_gguf(model, "pattern of sliding windows");
  }
}

// The longest context over which llama.cpp computes as we do. llama.cpp has a sliding window only for families with a
// window_period, and never changes RoPE's scaling with a row's length.
int64_t faithful_context(const Architecture& model, const Config& config) {
  const int64_t whole = config.stretched(model.context);
  int64_t context = std::min(whole, model.ropes[0].usual_length);
  for (const AttentionSpec& attention : model.blocks_of<AttentionSpec>()) {
    if (attention.window > 0 && model.gguf.window_period == 0) context = std::min(context, attention.window);
  }
  if (context < whole)
    log::note("llama.cpp follows this model for {} tokens only, so that is the file's context.", context);
  return context;
}

// The factor by which the scaling slows each of RoPE's frequencies.
std::vector<float> rope_divisors(const Rope& rope, const Rope::Speeds& speeds) {
  std::vector<float> divisors;
  for (int64_t pair = 0; pair < rope.pairs(); ++pair) {
    const double unscaled = std::pow(rope.theta, -static_cast<double>(pair) / static_cast<double>(rope.pairs()));
    divisors.push_back(static_cast<float>(unscaled / speeds.frequencies[pair]));
  }
  return divisors;
}

// Any fixed scaling amounts to a divisor for each frequency, and an amplitude. Only some families read divisors; the
// others need the scaling's name. Returns the context that the model was first trained on, if the scaling has one.
std::optional<int64_t> add_rope_scaling(const ArchitectureKeys& keys, const Architecture& model) {
  using enum GgufSpec::Scaling;
  const Rope& rope = model.ropes[0];
  const std::vector<float> divisors = rope_divisors(rope, rope.usual);
  const auto add_vector = [&](const char* name, const std::vector<float>& values) {
    keys.file.add(name, {std::ssize(values)}, StoredType::Float32, [values] { return at::tensor(values); });
  };
  const auto [least, most] = std::ranges::minmax(divisors);
  if (model.gguf.scaling == LongRope && !rope.beyond.frequencies.empty()) {
    add_vector("rope_factors_short.weight", divisors);
    add_vector("rope_factors_long.weight", rope_divisors(rope, rope.beyond));
    keys.number("rope.scaling.attn_factor", rope.usual.amplitude);
    return rope.usual_length;
  }
  if (rope.usual.amplitude == 1 && most < least * 1.0001) {
    if (most < 1.0001) return std::nullopt;
    keys.text("rope.scaling.type", "linear");
    keys.number("rope.scaling.factor", divisors[0]);
    return std::nullopt;
  }
  if (model.gguf.scaling == Divisors) {
    add_vector("rope_freqs.weight", divisors);
    keys.number("rope.scaling.attn_factor", rope.usual.amplitude);
    return std::nullopt;
  }
  if (rope.yarn_factor <= 1 || model.gguf.scaling == Linear || (!rope.yarn_truncates && model.gguf.scaling != AnyYarn))
    refuse_gguf(model, "RoPE scaling");
  if (!rope.yarn_truncates) log::note("llama.cpp rounds the ends of YaRN's ramp, so its results differ slightly.");
  keys.text("rope.scaling.type", "yarn");
  keys.number("rope.scaling.factor", rope.yarn_factor);
  // llama.cpp multiplies attn_factor by YaRN's usual amplitude.
  keys.number("rope.scaling.attn_factor", rope.usual.amplitude / (1 + (0.1 * std::log(rope.yarn_factor))));
  return rope.yarn_length;
}

void add_hyperparameters(GgufFile& file, const Architecture& model, const Config& config) {
  check_fixed_parts(model);
  const ArchitectureKeys keys{file, model.gguf.name + "."};
  keys.count("vocab_size", model.vocabulary);
  keys.count("context_length", faithful_context(model, config));
  keys.count("embedding_length", model.hidden);
  keys.count("block_count", model.depth());
  keys.count("feed_forward_length", model.intermediate);
  keys.count("attention.head_count", model.heads);
  keys.count("attention.head_count_kv", model.kv_heads);
  keys.count("attention.key_length", model.head_size);
  keys.count("attention.value_length", model.head_size);
  if (const ExpertsSpec experts = model.experts(); experts.count > 0) {
    keys.count("expert_count", experts.count);
    keys.count("expert_used_count", experts.chosen);
    keys.count("expert_feed_forward_length", experts.width);
    if (experts.shared_width > 0) keys.count("expert_shared_feed_forward_length", experts.shared_width);
  }
  if (model.gguf.window_period > 0) keys.count("attention.sliding_window", model.attention(0).window);
  keys.number("attention.layer_norm_rms_epsilon", model.norm_eps);
  if (const double cap = model.attention(0).cap; cap != 0) keys.number("attn_logit_softcapping", cap);
  if (model.logit_cap != 0) keys.number("final_logit_softcapping", model.logit_cap);
  for (const auto& [key, value] : model.gguf.numbers) keys.number(key, value);

  keys.number("rope.freq_base", model.ropes[0].theta);
  keys.count("rope.dimension_count", 2 * model.ropes[0].pairs());
  if (model.ropes.size() > 1) keys.number("rope.freq_base_swa", model.ropes[1].theta);
  std::optional<int64_t> original = add_rope_scaling(keys, model);
  if (model.query_gain != 0) {  // llama.cpp takes the gain's period from original_context_length too
    if (original.value_or(model.query_period) != model.query_period) refuse_gguf(model, "RoPE scaling");
    original = model.query_period;
    keys.number("attention.temperature_scale", model.query_gain);
  }
  if (original) keys.count("rope.scaling.original_context_length", *original);
}

// llama.cpp's name for the pre-tokenizer, which splits a text into words.
std::string splitter_name(const Vocabulary& vocabulary, const fs::path& folder) {
  if (!vocabulary.byte_level) return "default";
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto words_with = [&](const std::string& numbers) {
    return endings + R"(|[^\r\n\p{L}\p{N}]?\p{L}+|)" + numbers + R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces;
  };
  const auto cased_words_with = [&](const std::string& ending, const std::string& numbers) {
    const std::string upper = R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
    const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
    return fmt::format(R"({0}*{1}+{2}|{0}+{1}*{2}|{3}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{4})", upper, lower, ending,
                       numbers, spaces);
  };
  const std::string splits = join(vocabulary.splits, ",");
  if (splits == words_with(R"(\p{N}{1,3})")) return vocabulary.whole_words ? "llama-bpe" : "dbrx";
  if (splits == words_with(R"(\p{N})")) return "qwen2";
  if (splits == cased_words_with("", R"(\p{N})")) return "tekken";
  if (splits == cased_words_with(endings + "?", R"(\p{N}{1,3})")) return "gpt-4o";
  if (splits == "Digits,ByteLevel") return "smollm";
  if (splits == "ByteLevel") return "gpt-2";
  throw ConfigError(
      "--format: the tokenizer in {} splits text in a way that has no GGUF name here. Export the model as "
      "`merged`, and run llama.cpp's convert_hf_to_gguf.py on that.",
      folder.string());
}

// The vocabulary, special tokens, chat template and sampling settings, and the name, which may affect tokenising.
void add_tokenizer(GgufFile& file, const Architecture& model, const Prompter& prompter, const PromptFormat& format) {
  const Config& config = prompter.recipe().config();
  const ModelText& text = prompter.recipe().model();
  const TokenIds around_nothing = prompter.tokenizer().encode("", Tokenizer::Specials::Add);
  Vocabulary vocabulary = read_vocabulary(text.folder, text.vocabulary_size);
  const auto set = [&](const char* key, const auto& value) { file.set(std::string("tokenizer.ggml.") + key, value); };

  set("model", std::string(vocabulary.byte_level ? "gpt2" : "llama"));
  set("pre", splitter_name(vocabulary, text.folder));
  // llama.cpp prints user-defined tokens, and finds them in the raw text, where a space is not yet U+2581.
  for (const int32_t id : prompter.answer_tokens()) vocabulary.kinds.at(id) = Vocabulary::Kind::UserDefined;
  for (size_t id = 0; id < vocabulary.pieces.size() && !vocabulary.byte_level; ++id) {
    if (vocabulary.kinds[id] == Vocabulary::Kind::UserDefined) replace_all(vocabulary.pieces[id], "\u2581", " ");
  }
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
  // The first stop token is the one that training put after each answer.
  if (const TokenIds stop_ids = prompter.stop_ids(); !stop_ids.empty())
    set("eot_token_id", static_cast<uint32_t>(stop_ids.front()));

  if (const auto own = configured_chat_template(config.prompt)) vocabulary.chat_template = own;
  if (format.chat_template) vocabulary.chat_template = format.chat_template;
  if (vocabulary.chat_template) file.set("tokenizer.chat_template", *vocabulary.chat_template);

  const GenerationConfig& generation = config.generation;  // llama.cpp's defaults for a request
  file.set("general.sampling.temp", static_cast<float>(generation.do_sample ? generation.temperature : 0));
  file.set("general.sampling.top_k", static_cast<int32_t>(std::min<int64_t>(generation.top_k, INT32_MAX)));
  file.set("general.sampling.top_p", static_cast<float>(generation.top_p));
  file.set("general.sampling.min_p", 0.0F);
  file.set("general.sampling.penalty_repeat", static_cast<float>(generation.repetition_penalty));
  const auto name_of_model = model.gguf.model_name;
  file.set("general.name", name_of_model != nullptr ? name_of_model(vocabulary.pieces)
                                                    : fs::path(config.base_model).filename().string());
}

// Puts the rows of a module's weight, bias or LoRA B in the order that llama.cpp's RoPE needs.
Tensor in_llama_cpp_order(const Tensor& rows, const Module& module, const Architecture& model) {
  if (!module.rotated || !model.gguf.interleaved_rope) return rows;
  return rows.unflatten(0, {-1, 2, model.head_size / 2}).transpose(1, 2).reshape(rows.sizes());
}

std::string gguf_name_of(const ModulePlace& place) { return fmt::format("blk.{}.{}", place.layer, place.gguf_name); }

// Calls body(places) for each of the layer's linear modules in llama.cpp, where one tensor has a module of all experts.
template <typename Body>
void for_gguf_modules(const Architecture& model, int64_t layer, const Body& body) {
  std::map<std::string, std::vector<ModulePlace>> modules;
  for (const ModulePlace& place : model.places({layer, layer + 1})) modules[place.gguf_name].push_back(place);
  for (const auto& [name, places] : modules) body(places);
}

// Adds a tensor with the values of each place, which have that shape. The experts' values are stacked.
void add_module(GgufFile& file, const std::string& suffix, const std::vector<ModulePlace>& places,
                std::vector<int64_t> shape, StoredType type, const std::function<Tensor(const ModulePlace&)>& values) {
  const std::string name = gguf_name_of(places[0]) + suffix;
  if (places[0].expert < 0) return file.add(name, shape, type, [=] { return values(places[0]); });
  shape.insert(shape.begin(), std::ssize(places));
  file.add(name, shape, type, [=] {
    Tensor stack = at::empty(shape);
    for (const ModulePlace& place : places) stack[place.expert].copy_(values(place));
    return stack;
  });
}

// llama.cpp takes routers and biases only in float32.
void add_linear_modules(GgufFile& file, MergedWeights& weights, int64_t layer, StoredType type) {
  const Architecture& model = weights.architecture();
  for_gguf_modules(model, layer, [&](const std::vector<ModulePlace>& places) {
    const ModulePlace& first = places[0];
    add_module(file, ".weight", places, {first.out, first.in}, first.is_quantisable() ? type : StoredType::Float32,
               [&](const ModulePlace& place) { return in_llama_cpp_order(weights.read(place), place, model); });
    if (!model.projection_of(first).bias) return;
    add_module(file, ".bias", places, {first.out}, StoredType::Float32, [&](const ModulePlace& place) {
      return in_llama_cpp_order(weights.files().floats(model, place, WeightFiles::Part::Bias), place, model);
    });
  });
}

void add_tensors(GgufFile& file, MergedWeights& weights, StoredType type) {
  const Architecture& model = weights.architecture();
  const auto add = [&](const std::string& name, const std::string& source, const std::vector<int64_t>& shape) {
    const bool is_norm = shape.size() == 1 && source.ends_with(".weight");
    file.add(name, shape, type, [&weights, &model, source, is_norm] {
      const Tensor values = weights.read(source);
      return is_norm ? values.to(at::kFloat) + model.norm_offset : values;
    });
  };
  const std::string embedding = model.embedding_path() + ".weight";
  if (model.gguf.head == GgufSpec::Head::Tied && !weights.tied()) refuse_gguf(model, "untied head");
  add("token_embd.weight", embedding, {model.vocabulary, model.hidden});
  add("output_norm.weight", model.naming.weight_prefix + "norm.weight", {model.hidden});
  if (!weights.tied() || model.gguf.head == GgufSpec::Head::Separate)
    add("output.weight", weights.tied() ? embedding : model.naming.head + ".weight", {model.vocabulary, model.hidden});
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    const std::string prefix = fmt::format("blk.{}.", layer);
    for (const BlockSpec& block : model.layer(layer).blocks) {
      for (const NormSpec& norm : block.norms) {
        for (const Module& module : norm.modules)
          add(prefix + module.gguf_name + ".weight", model.weight_path(layer, module.name + ".weight"), {norm.width});
      }
      for (const Module& other : block.vectors)
        add(prefix + other.gguf_name, model.weight_path(layer, other.name), {other.out});
    }
    add_linear_modules(file, weights, layer, type);
  }
}

}  // namespace

void write_gguf_model(const fs::path& path, MergedWeights& weights, const Prompter& prompter,
                      const PromptFormat& format, StoredType type) {
  const Architecture& model = weights.architecture();
  GgufFile file;
  file.set("general.architecture", model.gguf.name);
  file.set<std::string>("general.type", "model");
  file.set("general.file_type", traits_of(type).file_type);
  file.set<uint32_t>("general.quantization_version", 2);
  add_hyperparameters(file, model, prompter.recipe().config());
  add_tokenizer(file, model, prompter, format);
  add_tensors(file, weights, type);
  file.write(path);
}

Tensor read_gguf_rows(std::string_view file, const Architecture& model, const ChangedRows& rows) {
  if (!rows.place) {
    const bool embedding = rows.name == model.embedding_path() + ".weight";
    return read_gguf_matrix(file, embedding ? "token_embd.weight" : "output.weight").index_select(0, rows.indices);
  }
  const ModulePlace& place = *rows.place;
  const Tensor stored = read_gguf_matrix(file, gguf_name_of(place) + ".weight", place.expert);
  return stored.index_select(0, in_llama_cpp_order(rows.indices, place, model).argsort());
}

// Each module's scale is folded into its B. An alpha of 0 then tells llama.cpp to scale no further.
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter,
                        StoredType type) {
  const AdapterStyle& style = adapter.layout->style();
  if (style.dora || style.changes_embeddings() || adapter.layout->has_head_lora()) {
    throw ConfigError(
        "--format: llama.cpp's adapters hold no DoRA, and no change to the embedding or the head. Pass --format gguf "
        "to merge them in.");
  }
  GgufFile file;
  file.set("general.architecture", model.gguf.name);
  file.set<std::string>("general.type", "adapter");
  file.set<std::string>("adapter.type", "lora");
  file.set("adapter.lora.alpha", 0.0F);
  const auto a_of = [&](const ModulePlace& place) { return adapter.module(place).value().a; };
  const auto b_of = [&](const ModulePlace& place) {
    const ops::LoraModule module = adapter.module(place).value();
    return in_llama_cpp_order(module.b * module.scale, place, model);
  };
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    for_gguf_modules(model, layer, [&](const std::vector<ModulePlace>& places) {
      const std::optional<ops::LoraModule> module = adapter.module(places[0]);
      if (!module) return;
      add_module(file, ".weight.lora_a", places, module->a.sizes().vec(), type, a_of);
      add_module(file, ".weight.lora_b", places, module->b.sizes().vec(), type, b_of);
    });
  }
  file.write(path);
}

}  // namespace finetune
