#include "starter/chat_formats.h"

#include "base/files.h"
#include "base/strings.h"

namespace finetune {
namespace {

// Jinja for a format that writes `opening`, and then each turn as `before` ROLE `between` CONTENT `after`.
std::string turns_template(const char* opening, const char* before, const char* between, const char* content,
                           const char* after) {
  return fmt::format(
      "{0}{{% for message in messages %}}{{{{ '{1}' + message.role + '{2}' + {3} + '{4}' }}}}{{% endfor %}}"
      "{{% if add_generation_prompt %}}{{{{ '{1}assistant{2}' }}}}{{% endif %}}",
      opening, before, between, content, after);
}

// Whether a name such as qwen3_nothink or phi_3 starts with the name of the model's family.
bool is_of_family(const std::string& name, const std::string& base_model, const Translation& theirs) {
  const std::string family = name.substr(0, name.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
  std::string model = base_model;
  if (const auto file = theirs.find_local(base_model + "/config.json"))
    model = fs::path(*file).parent_path().filename().string() + " " +
            dump_json(read_json(*file).value("model_type", Json()));
  return !family.empty() && ascii_lower(model).find(family) != std::string::npos;
}

}  // namespace

void use_chat_format(Translation& theirs, const std::string& key, const std::string& name,
                     const std::string& base_model, bool trims, OrderedJson& layout) {
  if (!layout.contains("/prompt/chat"_json_pointer) || theirs.is_given("prompt.chat.template_file")) return;
  OrderedJson& chat = layout["prompt"]["chat"];
  if (name == "chatml") {
    chat["template_text"] = turns_template("", "<|im_start|>", R"(\n)", "message.content", R"(<|im_end|>\n)");
  } else if (name == "llama3") {
    chat["template_text"] = turns_template("{{ bos_token }}", "<|start_header_id|>", R"(<|end_header_id|>\n\n)",
                                           trims ? "(message.content | trim)" : "message.content", "<|eot_id|>");
  } else if (is_of_family(name, base_model, theirs)) {
    theirs.drop(key,
                "the model's own chat template is used, which may have another default system prompt or format for "
                "tools. For another, set prompt.chat.template_file.");
  } else {
    theirs.refuse(key, fmt::format("`{}` is neither chatml, llama3 nor the model's own format. Pass --set "
                                   "prompt.chat.template_file=FILE with it as Jinja.",
                                   name));
  }
}

}  // namespace finetune
