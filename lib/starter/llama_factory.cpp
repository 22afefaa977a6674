#include "base/strings.h"
#include "config/config_file.h"
#include "config/kinds.h"
#include "starter/layout.h"
#include "starter/translation.h"

namespace finetune {
namespace {

// Its lists are text with commas.
std::vector<std::string> items_of(const OrderedJson& value) {
  std::vector<std::string> items;
  for (const OrderedJson& part : value) {
    for (const std::string& item : split(part.is_string() ? part.get<std::string>() : part.dump(), ','))
      items.emplace_back(trim(item));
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

  std::vector<Translation::Dataset> find_all(const std::string& key, const std::string& stage) {
    std::vector<Translation::Dataset> datasets;
    for (const std::string& name : items_of(theirs_.take(key))) {
      const auto entry = std::ranges::find(entries_.children, name, &Node::name);
      if (entry != entries_.children.end() && !path_of(*entry).empty()) {
        datasets.push_back({path_of(*entry), layout_of(*entry, stage)});
      } else {
        theirs_.drop(fmt::format("{} ({})", key, name),
                     "no dataset_info.json gives a file or a hub id for it. Run this in LLaMA-Factory's folder, or "
                     "pass --dataset.");
      }
    }
    return datasets;
  }

  // What an entry has where it says nothing.
  OrderedJson layout_of(const Node& entry, const std::string& stage) {
    const auto column = [&](const char* role, const char* usual) {
      return text_at(entry, join_key("columns", role), usual);
    };
    const std::string prompt = column("prompt", "instruction");
    if (stage == "pt") return {{"prompt", {{"text", {{"column", prompt}}}}}};
    const bool ranked = stage == "dpo" || stage == "rm";
    const std::string answer = ranked ? column("chosen", "chosen") : column("response", "output");
    OrderedJson keys;
    if (text_at(entry, "formatting", "alpaca") == "alpaca") {
      const bool queried = !entry.has("columns") || entry.has("columns.query");
      keys = exchange_keys(template_field(prompt) + (queried ? "\n" + template_field(column("query", "input")) : ""),
                           prompt, answer, /*chats=*/true);
    } else {
      keys["prompt"]["chat"]["column"] = column("messages", "conversations");
      if (ranked) keys["output_features"] = OrderedJson::array({{{"name", answer}}});
    }
    if (ranked) keys["trainer"]["rejected_column"] = column("rejected", "rejected");
    if (stage == "kto") keys["trainer"]["label_column"] = column("kto_tag", "kto_tag");
    for (const char* role : {"system", "history", "tools", "images", "videos", "audios"}) {
      const bool read =
          column(role, role) == role && !std::string_view(role).ends_with("os") && std::string_view(role) != "images";
      if (entry.has(join_key("columns", role)) && !read)
        theirs_.drop(fmt::format("{}.columns.{}", entry.name, role),
                     "only text columns named system, history and tools are read.");
    }
    return keys;
  }

 private:
  static std::string text_at(const Node& entry, const std::string& key, const char* usual) {
    return entry.has(key) ? entry.find(key)->text : usual;
  }

  std::string path_of(const Node& entry) const {
    if (entry.has("hf_hub_url"))
      return "hf://" + text_at(entry, "hf_hub_url", "") +
             (entry.has("subset") ? "--" + text_at(entry, "subset", "") : "");
    return entry.has("file_name") ? (folder_ / text_at(entry, "file_name", "")).string() : "";
  }

  Translation& theirs_;
  fs::path folder_;
  Node entries_;
};

// Gives the stage as it is translated.
std::string factory_objective(Translation& theirs) {
  std::string stage = theirs.take_text("stage", "sft");
  if (stage == "dpo") {
    const std::string loss = theirs.take_text("pref_loss", "sigmoid");
    theirs.draft.set("trainer.type", loss == "orpo" || loss == "simpo" ? loss : "dpo");
    if (loss == "ipo") theirs.draft.set("trainer.dpo_loss_type", loss);
    if (loss == "hinge" || loss == "kto_pair")
      theirs.drop("pref_loss", "it is not supported, so DPO's own loss is used.");
  } else if (stage == "kto" || stage == "rm") {
    theirs.draft.set("trainer.type", stage == "rm" ? "reward" : stage);
  } else if (stage != "sft" && stage != "pt") {
    theirs.drop(
        "stage",
        "its reward model cannot be read, so this config is for supervised training. docs/objectives.md has ours.");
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
  if (const std::string start = theirs.take_text("adapter_name_or_path"); !start.empty())
    theirs.carry("adapter_name_or_path", "adapter.pretrained_adapter_weights",
                 theirs.find_local(start).value_or(start));
}

}  // namespace

void translate_llama_factory(Translation& theirs, const ConfigSource& flags) {
  const std::string stage = factory_objective(theirs);
  DatasetIndex index(theirs);
  std::vector<Translation::Dataset> datasets = index.find_all("dataset", stage);
  if (datasets.empty()) datasets.push_back({"", index.layout_of({}, stage)});
  for (const Translation::Dataset& held_out : index.find_all("eval_dataset", stage))
    theirs.draft.keys["validation_set"].push_back(held_out.path);
  theirs.set_model_and_data(theirs.take_text("model_name_or_path"), datasets, flags);
  theirs.hold_out("val_size");
  factory_adapter(theirs);
  theirs.draft.keys["trainer"].update({{"epochs", 3}, {"batch_size", 8}, {"learning_rate", 5e-5}});
  theirs.draft.set("preprocessing.global_max_sequence_length", 2048);
  theirs.carry({{"cutoff_len", "preprocessing.global_max_sequence_length"},
                {"num_train_epochs", "trainer.epochs"},
                {"per_device_train_batch_size", "trainer.batch_size"},
                {"pref_beta", "trainer.beta"},
                {"simpo_gamma", "trainer.simpo_gamma"},
                {"dpo_label_smoothing", "trainer.dpo_label_smoothing"},
                {"kto_chosen_weight", "trainer.desirable_weight"},
                {"kto_rejected_weight", "trainer.undesirable_weight"}});
  theirs.carry_optimizer("optim", "lr_scheduler_type", "linear");
  if (!theirs.take("max_samples").is_null())
    theirs.drop("max_samples", "all rows are used. preprocessing.sample_size takes a random sample.");
  if (theirs.take_flag("packing"))
    theirs.drop("packing", "rows are always packed, but a batch counts rows, not packs.");
  if (!theirs.take("template").is_null() && stage != "pt")
    theirs.drop("template", "the model's own chat template is used. For another, set prompt.chat.template_file.");
}

}  // namespace finetune
