#include "base/log.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "export/gguf_model.h"
#include "text/chat.h"
#include "text/chat_sources.h"

// Ollama runs Go's templates, not Jinja. So the Jinja template is rendered with marks in place of the turns' contents,
// and the text between the marks goes into a Go template.
namespace finetune {
namespace {

constexpr std::string_view kSystemMark = "zqxsystemzqx";
constexpr std::string_view kUserMark = "zqxuserzqx";
constexpr std::string_view kAnswerMark = "zqxanswerzqx";
constexpr size_t kMostModelfileMib = 16;

// A JSON string is a Go string too. Unprintable characters, such as a no-break space, are escaped: Ollama's parser
// would delete them.
std::string go_string(std::string_view text) {
  const std::string literal = dump_json(text);
  std::string escaped;
  for (std::string_view rest = literal; !rest.empty(); rest.remove_prefix(unicode::first(rest).size)) {
    const char32_t code = unicode::first(rest).code;
    if (unicode::is_printable(code)) {
      unicode::append(escaped, code);
    } else {
      escaped += fmt::format("\\U{:08x}", static_cast<uint32_t>(code));
    }
  }
  return escaped;
}

std::string go_text(std::string_view text) { return text.empty() ? "" : fmt::format("{{{{ {} }}}}", go_string(text)); }

// Quotes a Modelfile command's value, which can have no escapes. Returns nothing if Ollama would misread the text.
std::optional<std::string> modelfile_value(std::string_view text) {
  const auto is_kept = [](char32_t code) { return unicode::is_printable(code) || code == '\n' || code == '\t'; };
  if (unicode::valid_bytes(text) < text.size() || !unicode::strip_left(text, is_kept).empty() ||
      text.find(R"(""")") != std::string_view::npos)
    return std::nullopt;
  return fmt::format("{0}{1}{0}", text.find('"') == std::string_view::npos ? R"(")" : R"(""")", text);
}

// Go template text in which every `mark` becomes the field.
std::string go_with(std::string_view text, std::string_view mark, std::string_view field) {
  const size_t at = text.find(mark);
  if (at == std::string_view::npos) return go_text(text);
  return fmt::format("{}{{{{ .{} }}}}{}", go_text(text.substr(0, at)), field,
                     go_with(text.substr(at + mark.size()), mark, field));
}

// Returns "" if the template rejects such turns. Ollama adds BOS itself.
std::string render_marks(const ChatTemplate& chat, const std::string& bos,
                         const std::vector<std::string_view>& marks) try {
  Conversation conversation;
  for (const std::string_view mark : marks) {
    const char* speaker = mark == kUserMark ? "user" : "assistant";
    conversation.messages.push_back({{"role", mark == kSystemMark ? "system" : speaker}, {"content", mark}});
  }
  const std::string text = chat.render_prompt(conversation);
  return text.substr(text.starts_with(bos) ? bos.size() : 0);
} catch (const InputError&) {
  return "";
}

// Each turn's text runs from its content to the next turn's, and so ends with the next turn's header.
std::optional<std::string> go_template(const ChatTemplate& chat, const std::string& bos) {
  constexpr size_t kNowhere = std::string::npos;
  const std::string alone = render_marks(chat, bos, {kUserMark});
  const std::string instructed = render_marks(chat, bos, {kSystemMark, kUserMark});
  const std::string continued = render_marks(chat, bos, {kUserMark, kAnswerMark, kUserMark});
  const size_t question = continued.find(kUserMark);
  const size_t answer = continued.find(kAnswerMark, question);
  const size_t next = continued.find(kUserMark, answer);
  if (alone.find(kUserMark) == kNowhere || next == kNowhere) return std::nullopt;

  std::string opening = go_text(alone.substr(0, alone.find(kUserMark)));
  if (instructed.find(kSystemMark) < instructed.find(kUserMark)) {
    opening = fmt::format("{{{{ if .System }}}}{}{{{{ else }}}}{}{{{{ end }}}}",
                          go_with(instructed.substr(0, instructed.find(kUserMark)), kSystemMark, "System"), opening);
  }
  return fmt::format(R"({}
{{{{- range $i, $_ := .Messages }}}}
{{{{- $last := eq (len (slice $.Messages $i)) 1 }}}}
{{{{- if and (eq .Role "user") $last }}}}{}
{{{{- else if eq .Role "user" }}}}{}
{{{{- else if and (eq .Role "assistant") $last }}}}{{{{ .Content }}}}
{{{{- else if eq .Role "assistant" }}}}{}
{{{{- end }}}}
{{{{- end }}}})",
                     opening, go_with(alone.substr(alone.find(kUserMark)), kUserMark, "Content"),
                     go_with(continued.substr(question, answer - question), kUserMark, "Content"),
                     go_with(continued.substr(answer, next - answer), kAnswerMark, "Content"));
}

std::string ollama_template(const Prompter& prompter, const PromptFormat& format) {
  const Recipe& recipe = prompter.recipe();
  if (!format.chat_template && !recipe.config().prompt.chat) return "{{ .Prompt }}";
  ChatOptions options{.template_text = format.chat_template};
  if (!options.template_text)
    options.template_text = configured_chat_template(recipe.config().prompt, recipe.model().folder);
  const std::string bos =
      prompter.tokenizer().decode(prompter.tokenizer().encode("", Tokenizer::Specials::AddBefore), false);
  const std::optional<std::string> written = go_template(ChatTemplate(recipe.model().folder, options), bos);
  if (!written) log::warning("the chat template has no form in Ollama, so the Modelfile passes a prompt on as it is.");
  if (format.rewrites_text)
    log::note("Ollama cannot lower-case or escape a request, as training did. Do that before sending it.");
  return written.value_or("{{ .Prompt }}");
}

// Ollama's own defaults sample more freely, and penalise repeats.
std::string ollama_parameters(const Prompter& prompter) {
  const GenerationConfig& generation = prompter.recipe().config().generation;
  std::string lines;
  const auto add = [&](const char* name, const auto& value) { lines += fmt::format("PARAMETER {} {}\n", name, value); };
  for (const int32_t id : prompter.stop_ids()) {
    const std::string text = prompter.tokenizer().decode({&id, 1}, false);
    if (trim(text).empty()) continue;
    if (const auto value = modelfile_value(text)) {
      add("stop", *value);
    } else {
      log::warning("a Modelfile cannot hold the stop token {}. Name it in each request's `stop`.", dump_json(text));
    }
  }
  add("temperature", generation.do_sample ? generation.temperature : 0);
  add("top_k", generation.top_k);
  add("top_p", generation.top_p);
  add("repeat_penalty", generation.repetition_penalty);
  if (generation.max_new_tokens) add("num_predict", *generation.max_new_tokens);
  return lines;
}

// The first line has a checksum of the rest, so that a later export can tell whether someone has edited the file.
std::string signed_text(const std::string& body) {
  return fmt::format("# Written by finetune, checksum {}\n{}", sha256(body).substr(0, 8), body);
}

bool may_replace(const fs::path& path, const std::string& from_line) {
  if (!fs::exists(fs::symlink_status(path))) return true;
  if (!fs::is_regular_file(path) || fs::file_size(path) > kMostModelfileMib * kMiB) return false;
  const std::string text = read_file(path);
  const std::string body = text.substr(text.find('\n') + 1);
  return text == signed_text(body) && body.starts_with(from_line);
}

}  // namespace

void write_modelfile(const fs::path& gguf, const Prompter& prompter, const PromptFormat& format,
                     const std::optional<fs::path>& base, const std::optional<fs::path>& projector) {
  std::vector<std::pair<std::string, std::string>> files = {
      {base ? "ADAPTER" : "FROM", "./" + gguf.filename().string()}};
  if (base) files.insert(files.begin(), {"FROM", *base});
  const size_t own = files.size();  // the lines by which a Modelfile is known for this file's
  if (projector) files.emplace_back("FROM", "./" + projector->filename().string());
  std::vector<std::string> lines;
  for (const auto& [command, file] : files) {
    const std::optional<std::string> name = modelfile_value(file);
    if (!name) {
      return log::warning(
          "no Modelfile is written, since Ollama cannot read a character of the name {}. For Ollama, choose a plainer "
          "{}.",
          go_string(file.substr(file.starts_with("./") ? 2 : 0)), file == base ? "path" : "--output");
    }
    lines.push_back(fmt::format("{} {}\n", command, *name));
  }
  const std::string from_line = join({lines.begin(), lines.begin() + static_cast<int64_t>(own)}, "");
  const std::string text = signed_text(fmt::format("{}TEMPLATE \"\"\"{}\"\"\"\n{}", join(lines, ""),
                                                   ollama_template(prompter, format), ollama_parameters(prompter)));
  for (const fs::path& path : {gguf.parent_path() / "Modelfile", fs::path(gguf.string() + ".Modelfile")}) {
    if (path == gguf || !may_replace(path, from_line)) continue;
    write_file(path, text);
    return log::info("For Ollama: ollama create NAME -f {}", path.string());
  }
  log::warning("{}.Modelfile has been edited, so it is left as it is. Today's would be:\n{}", gguf.string(), text);
}

}  // namespace finetune
