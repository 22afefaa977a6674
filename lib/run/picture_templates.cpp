#include "run/picture_templates.h"

namespace finetune {
namespace {

constexpr std::string_view kMediaMarker = "<__media__>";

// Turns each marker into a part. A server's markers are all alike, but have a random middle.
constexpr std::string_view kMarkersToParts =
    R"({%- set media = namespace(marker='', messages=[], parts=[], found=false) %}
{%- for message in messages %}
  {%- set media.parts = [] %}
  {%- set media.found = false %}
  {%- if message['role'] == 'user' %}
    {%- for part in ([{'type': 'text', 'text': message['content']}] if message['content'] is string else message['content']) %}
      {%- for piece in part['text'].split('<__media') %}
        {%- set rest = '' if loop.first else piece.split('__>')[0] + '__>' %}
        {%- if rest %}
          {%- set media.found = true %}
          {%- set media.marker = '<__media' + rest %}
          {%- set media.parts = media.parts + [{'type': 'image'}] %}
        {%- endif %}
        {%- set text = piece[rest | length:] %}
        {%- set media.parts = media.parts + ([{'type': 'text', 'text': text}] if text else []) %}
      {%- endfor %}
    {%- endfor %}
  {%- endif %}
  {%- set media.messages = media.messages + [{'role': 'user', 'content': media.parts} if media.found else message] %}
{%- endfor %}
{%- set messages = media.messages %})";

// The prompt for one turn, with `picture` before or after a word. Empty if the template rejects the turn.
std::string prompt_with(const ChatTemplate& chat, std::string_view picture, bool first) try {
  const std::string content = first ? fmt::format("{}a", picture) : fmt::format("a{}", picture);
  Conversation conversation{OrderedJson::array({{{"role", "user"}, {"content", content}}})};
  conversation.pictures.resize(count_marks(content, kPicturePart));
  return chat.render_prompt(conversation);
} catch (const InputError&) {
  return {};
}

}  // namespace

std::string parts_around_text(const std::string& filled) {
  return R"({%- set turn = namespace(text='', pictures=[], parts=[]) %}
    {%- for part in ([{'type': 'text', 'text': message['content']}] if message['content'] is string else message['content']) %}
      {%- if part['type'] == 'text' %}
        {%- set turn.text = turn.text + part['text'] %}
      {%- else %}
        {%- set turn.pictures = turn.pictures + [part] %}
      {%- endif %}
    {%- endfor %}
    {%- set filled = )" +
         filled + R"( %}
    {%- set pieces = filled.split('<image>') %}
    {%- if pieces | length != turn.pictures | length + 1 %}
      {%- set turn.parts = turn.pictures + [{'type': 'text', 'text': filled}] %}
    {%- else %}
      {%- for piece in pieces %}
        {%- set turn.parts = turn.parts + ([{'type': 'text', 'text': piece}] if piece else []) %}
        {%- set turn.parts = turn.parts + ([] if loop.last else [turn.pictures[loop.index0]]) %}
      {%- endfor %}
    {%- endif %}
    )";
}

std::optional<std::string> with_media_markers(const std::string& source, const Recipe& recipe) {
  if (!recipe.pictures().sees()) return std::nullopt;
  const PictureProcessor& processor = recipe.pictures().processor();
  const std::string mark = processor.mark_in_plain_text();
  const std::string text = processor.text(processor.largest_view().size);
  const std::string before = text.substr(0, text.find_first_not_of('\n'));
  const std::string after = text.substr(text.find_last_not_of('\n') + 1);

  const ChatTemplate chat(recipe.model().folder, {.template_text = source});
  const auto differs = [&](bool first) {
    std::string trained = prompt_with(chat, kPicturePart, first);
    if (count_marks(trained, mark) != 1) return false;  // the template takes no pictures
    replace_all(trained, mark, fmt::format("{}{}{}", before, kMediaMarker, after));
    return trained != prompt_with(chat, kMediaMarker, first);
  };
  if (!differs(true) && !differs(false)) return std::nullopt;
  return fmt::format(
      "{}\n{{%- set rendered %}}{}{{% endset %}}\n"
      "{{{{- rendered.replace({}, {} + media.marker + {}) if media.marker else rendered }}}}",
      kMarkersToParts, source.ends_with('\n') ? source.substr(0, source.size() - 1) : source, dump_json(mark),
      dump_json(before), dump_json(after));
}

}  // namespace finetune
