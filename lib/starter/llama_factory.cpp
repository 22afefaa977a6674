#include "base/regex.h"
#include "base/strings.h"
#include "config/kinds.h"
#include "config/yaml.h"
#include "starter/layout.h"
#include "starter/translation.h"

namespace finetune {
namespace {

// LLaMA-Factory writes a list as text with commas.
std::vector<std::string> items_of(const OrderedJson& value) {
  std::vector<std::string> items;
  for (const OrderedJson& part : value) {
    for (const std::string& item : split(json_as_text(part), ',')) items.emplace_back(trim(item));
  }
  std::erase(items, "");
  return items;
}

// dataset_info.json, which gives each dataset's name a place and a layout.
class DatasetIndex {
 public:
  explicit DatasetIndex(Translation& theirs) : theirs_(theirs) {
    const auto file = theirs.find_local(theirs.take_text("dataset_dir", "data") + "/dataset_info.json");
    if (!file) return;
    folder_ = fs::path(*file).parent_path();
    Findings findings(*file);
    entries_ = parse_config_text(read_config_file(*file), findings);
  }

  // The datasets that are listed under `key`. `flag` is the flag that can replace them.
  std::vector<Translation::Dataset> find_all(const std::string& key, const char* flag, const std::string& stage) {
    std::vector<Translation::Dataset> datasets;
    for (const std::string& name : items_of(theirs_.take(key))) {
      const auto entry = std::ranges::find(entries_.children, name, &Node::name);
      if (entry != entries_.children.end() && (entry->has("hf_hub_url") || entry->has("file_name"))) {
        const OrderedJson size = sample_size_of(*entry);
        datasets.push_back({{path_of(*entry, /*sampled=*/!size.is_null())}, layout_of(*entry, stage), size});
      } else if (!theirs_.is_given(flag)) {
        theirs_.refuse(fmt::format("{} ({})", key, name),
                       fmt::format("no dataset_info.json gives a file or a hub id for it. Run this in LLaMA-Factory's "
                                   "folder, or pass --{}.",
                                   flag));
      }
    }
    return datasets;
  }

  // The entry's layout, with LLaMA-Factory's default for each column that the entry does not name.
  OrderedJson layout_of(const Node& entry, const std::string& stage) {
    const auto column = [&](const char* role, const char* usual) {
      return text_at(entry, join_key("columns", role), usual);
    };
    const std::string prompt = column("prompt", "instruction");
    if (stage == "pt") return document_keys(prompt);
    const bool ranked = stage == "dpo" || stage == "rm";
    const std::string answer = ranked ? column("chosen", "chosen") : column("response", "output");
    const bool alpaca = text_at(entry, "formatting", "alpaca") == "alpaca";
    OrderedJson keys = alpaca ? exchange_keys(template_field(prompt), prompt, answer, /*chats=*/true)
                              : chat_keys(column("messages", "conversations"));
    if (alpaca && (!entry.has("columns") || entry.has("columns.query"))) {
      keys["prompt"]["no_input_template"] = template_field(prompt);
      keys["prompt"]["chat"]["user"] = template_field(prompt) + "\n" + template_field(column("query", "input"));
    }
    if (ranked)
      keys.update(
          {{"output_features", feature(answer)}, {"trainer", {{"rejected_column", column("rejected", "rejected")}}}});
    if (stage == "kto") keys["trainer"]["label_column"] = column("kto_tag", "kto_tag");
    if (alpaca && column("system", "system") != "system")
      keys["prompt"]["chat"]["system"] = template_field(column("system", "system"));
    if (entry.has("columns.images")) add_pictures(entry, alpaca, keys);
    refuse_other_columns(entry, alpaca);
    if (const OrderedJson thinks = theirs_.take("enable_thinking"); thinks.is_boolean())
      keys["prompt"]["chat"]["template_kwargs"]["enable_thinking"] = thinks;
    if (const std::string name = theirs_.take_text("template"); !name.empty())
      use_chat_format(theirs_, "template", name, theirs_.take_text("model_name_or_path"), /*trims=*/false, keys);
    return keys;
  }

  bool has_pictures() const { return has_pictures_; }

 private:
  static std::string text_at(const Node& entry, const std::string& key, const char* usual) {
    return entry.has(key) ? entry.find(key)->text : usual;
  }

  // LLaMA-Factory's relative paths start at media_dir.
  void add_pictures(const Node& entry, bool alpaca, OrderedJson& keys) {
    has_pictures_ = true;
    const std::string column = text_at(entry, "columns.images", "");
    if (alpaca || (column != "images" && column != "image")) keys["prompt"]["image_columns"] = {column};
    const std::string media = theirs_.take_text("media_dir", folder_);
    if (entry.has("hf_hub_url")) return;
    const fs::path data = folder_ / text_at(entry, "file_name", "");
    const fs::path start = fs::is_directory(data) ? data : data.parent_path();
    std::error_code unknown;
    if (fs::equivalent(start, theirs_.find_local(media).value_or(media), unknown)) return;
    theirs_.differ(
        fmt::format("A picture's relative path starts at its data file, in {}. In LLaMA-Factory it starts in {}.",
                    start.string(), media));
  }

  void refuse_other_columns(const Node& entry, bool alpaca) {
    for (const std::string role : {"system", "history", "tools", "videos", "audios"}) {
      const bool is_text = role == "system" || role == "history" || role == "tools";
      const bool read = (is_text && text_at(entry, "columns." + role, "") == role) || (alpaca && role == "system");
      if (entry.has("columns." + role) && !read)
        theirs_.refuse(fmt::format("{}.columns.{}", entry.name, role),
                       "only pictures, and text columns named system, history and tools, are read.");
    }
    const Regex usual(
        "role|from|content|value|user|human|assistant|gpt|system|tool|observation|function|function_call");
    for (const Node& tag : entry.has("tags") ? entry.find("tags")->children : std::vector<Node>()) {
      if (!usual.matches_whole(tag.text))
        theirs_.refuse(fmt::format("{}.tags.{}", entry.name, tag.name),
                       "only OpenAI's and ShareGPT's names are read. Rename it in the data.");
    }
  }

  // num_samples draws rows at random, and max_samples then keeps the first of those.
  OrderedJson sample_size_of(const Node& entry) {
    if (!entry.has("num_samples")) return nullptr;
    theirs_.differ(
        "A dataset with fewer rows than its num_samples is used once. LLaMA-Factory repeats rows to make up the "
        "number.");
    const OrderedJson drawn = kinds::to_json(*entry.find("num_samples"));
    const OrderedJson most = theirs_.take("max_samples");
    return most.is_number() ? std::min(drawn, most) : drawn;
  }

  std::string path_of(const Node& entry, bool sampled) {
    std::string path = (folder_ / text_at(entry, "file_name", "")).string();
    std::string part = text_at(entry, "split", "train");
    if (entry.has("hf_hub_url")) {
      path = "hf://" + text_at(entry, "hf_hub_url", "");
      if (entry.has("subset")) path += "--" + text_at(entry, "subset", "");
      if (entry.has("folder")) path += "/" + text_at(entry, "folder", "");
      if (entry.has("subset") && entry.has("folder"))
        theirs_.refuse(entry.name + ".folder", "a folder cannot be combined with a subset. Keep one.");
    } else {
      part.erase(0, part.find('['));  // local files are one split
    }
    const std::string most = sampled ? "" : theirs_.take_text("max_samples");
    if (!most.empty() && part.ends_with(']')) {
      theirs_.refuse("max_samples", fmt::format("{} has a range of rows too. Keep one.", entry.name));
    } else if (!most.empty()) {
      part += "[:" + most + "]";
    }
    return part.empty() ? path : path + "#" + part;
  }

  Translation& theirs_;
  fs::path folder_;
  Node entries_;
  bool has_pictures_ = false;
};

// Returns the stage, or `sft` for a stage that is refused.
std::string factory_objective(Translation& theirs) {
  std::string stage = theirs.take_text("stage", "sft");
  if (stage == "dpo") {
    const std::string loss = theirs.take_text("pref_loss", "sigmoid");
    theirs.draft.set("trainer.type", loss == "orpo" || loss == "simpo" ? loss : "dpo");
    if (loss == "ipo") theirs.draft.set("trainer.dpo_loss_type", loss);
    if (loss != "sigmoid" && loss != "ipo" && loss != "orpo" && loss != "simpo")
      theirs.refuse("pref_loss", "this loss is not supported. Use sigmoid, ipo, orpo or simpo.");
  } else if (stage == "kto" || stage == "rm") {
    theirs.draft.set("trainer.type", stage == "rm" ? "reward" : stage);
  } else if (stage != "sft" && stage != "pt") {
    theirs.refuse("stage", "this stage's reward model cannot be read. docs/objectives.md has the rewards here.");
    return "sft";
  }
  return stage;
}

void factory_adapter(Translation& theirs) {
  if (theirs.take_text("finetuning_type", "lora") != "lora")
    theirs.drop("finetuning_type", "only LoRA is supported, so this config trains a LoRA adapter.");
  theirs.carry({{"quantization_bit", "quantization.bits"},
                {"lora_rank", "adapter.r"},
                {"lora_alpha", "adapter.alpha"},
                {"lora_dropout", "adapter.dropout"},
                {"use_dora", "adapter.use_dora"},
                {"use_rslora", "adapter.use_rslora"}});
  if (theirs.draft.keys.contains("quantization"))
    theirs.carry({{"quantization_type", "quantization.bnb_4bit_quant_type"}});
  if (theirs.peek("double_quantization") == false)
    theirs.carry("double_quantization", "quantization.bnb_4bit_use_double_quant", false);
  if (const OrderedJson method = theirs.peek("quantization_method"); method == "bnb" || method == "bitsandbytes")
    theirs.take("quantization_method");
  if (theirs.take_flag("pissa_init")) theirs.carry("pissa_init", "adapter.init_lora_weights", "pissa");
  const std::vector<std::string> targets = items_of(theirs.take("lora_target"));
  theirs.carry("lora_target", "adapter.target_modules",
               targets.empty() || targets[0] == "all" ? OrderedJson("all-linear") : OrderedJson(targets));
  for (const auto& [key, ours] : {Translation::Rename{"additional_target", "adapter.modules_to_save"},
                                  {"add_special_tokens", "model_parameters.new_tokens"}}) {
    if (const std::vector<std::string> items = items_of(theirs.take(key)); !items.empty())
      theirs.carry(key, ours, items);
  }
  const std::vector<std::string> starts = items_of(theirs.take("adapter_name_or_path"));
  if (starts.size() > 1)
    theirs.refuse("adapter_name_or_path", "only one adapter can be trained further. Merge the others into the base.");
  if (!starts.empty())
    theirs.carry("adapter_name_or_path", "adapter.pretrained_adapter_weights",
                 theirs.find_local(starts.back()).value_or(starts.back()));
}

// LLaMA-Factory's supervised term is a mean over answers, and its reference model is the base without the adapter.
void factory_loss(Translation& theirs) {
  OrderedJson& trainer = theirs.draft.keys["trainer"];
  const ObjectiveTraits& objective = theirs.objective();
  const bool paired = objective.pairs() && !objective.reward_model();
  if (!paired && !objective.verdicts()) {
    for (const char* key : {"pref_beta", "pref_ftx", "pref_loss"}) theirs.take(key);
    return;
  }
  trainer["beta"] = 0.1;
  if (paired) trainer["sft_average"] = "answer";
  if (objective.reference && theirs.draft.keys["adapter"].contains("pretrained_adapter_weights"))
    trainer["reference"] = "base";
  theirs.accept("pref_ftx", {0});
  if (paired) theirs.carry({{"pref_ftx", "trainer.sft_weight"}});
  theirs.carry({{"pref_beta", "trainer.beta"},
                {"simpo_gamma", "trainer.simpo_gamma"},
                {"dpo_label_smoothing", "trainer.dpo_label_smoothing"},
                {"kto_chosen_weight", "trainer.desirable_weight"},
                {"kto_rejected_weight", "trainer.undesirable_weight"}});
}

void factory_rows(Translation& theirs, const std::string& stage) {
  theirs.draft.set("preprocessing.global_max_sequence_length", 2048);
  theirs.carry({{"cutoff_len", "preprocessing.global_max_sequence_length"}});
  if (theirs.take_flag("disable_shuffling")) theirs.draft.set("trainer.should_shuffle", false);
  theirs.accept("mix_strategy", {"concat"});
  for (const char* key : {"template", "max_samples", "enable_thinking"})
    theirs.take(key);  // unused if no dataset took it
  if (theirs.take_flag("packing"))
    theirs.drop("packing", "rows are always packed, but a batch counts rows, not packs.");
  if (stage != "pt")
    return theirs.differ(
        "A row over cutoff_len loses the middle of its longest text. In LLaMA-Factory its prompt and answer lose their "
        "ends.");
  if (theirs.peek("packing").is_null())
    theirs.differ(
        "Each document has rows of its own. LLaMA-Factory joins them into rows of cutoff_len, so its batches have more "
        "tokens.");
}

// LLaMA-Factory scales a picture to within two areas, and then gives it to the model's processor. Only Qwen's processor
// keeps that size; the others scale it to sizes of their own.
void factory_pictures(Translation& theirs, bool has_pictures) {
  constexpr int64_t kUsualMostArea = int64_t{768} * 768;
  constexpr int64_t kQwenLeastArea = int64_t{256} * 256;
  const std::string kwargs = "preprocessing.image_processor_kwargs";
  for (const char* key : {"freeze_vision_tower", "freeze_multi_modal_projector"}) {
    if (theirs.peek(key) == false) theirs.drop(key, "the vision tower and its projector are always frozen.");
  }
  const OrderedJson most = theirs.peek("image_max_pixels");
  if (!Regex("qwen3_(?:vl|\\d).*").matches_whole(theirs.take_text("template"))) {
    if (!has_pictures) return;
    return theirs.differ(
        "The model's processor gets each picture as it is. LLaMA-Factory first scales it down to image_max_pixels.");
  }
  if (!has_pictures && most.is_null()) return;
  OrderedJson areas = {{"max_pixels", most.is_null() ? OrderedJson(kUsualMostArea) : most}};
  if (const OrderedJson least = theirs.take("image_min_pixels"); least.is_number() && least > kQwenLeastArea)
    areas["min_pixels"] = least;
  theirs.carry("image_max_pixels", kwargs, areas);
  theirs.differ(
      "A picture is resized once, and LLaMA-Factory resizes it twice, so its tokens may differ by a row or a column.");
}

}  // namespace

void translate_llama_factory(Translation& theirs) {
  const std::string stage = factory_objective(theirs);
  DatasetIndex index(theirs);
  std::vector<Translation::Dataset> datasets = index.find_all("dataset", "dataset", stage);
  if (datasets.empty()) datasets.push_back({{}, index.layout_of({}, stage)});
  theirs.set_model_and_data("model_name_or_path", "model_revision", datasets,
                            index.find_all("eval_dataset", "validation_set", stage));
  theirs.hold_out("val_size");
  factory_adapter(theirs);
  factory_rows(theirs, stage);
  factory_pictures(theirs, index.has_pictures());
  factory_loss(theirs);
  theirs.draft.keys["trainer"].update({{"epochs", 3}, {"batch_size", 8}, {"learning_rate", 5e-5}});
  theirs.carry({{"per_device_train_batch_size", "trainer.batch_size"}});
  carry_optimizer(theirs, "optim", "num_train_epochs");
  carry_schedule(theirs, "lr_scheduler_type", "linear");
}

}  // namespace finetune
