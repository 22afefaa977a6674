// Lets the Python tests call lib/text. `text_driver FOLDER` answers each line of JSON on standard input with one.

#include <ctime>
#include <iostream>

#include "base/error.h"
#include "base/json.h"
#include "base/regex.h"
#include "base/resources.h"
#include "text/chat.h"
#include "text/jinja/builtins.h"
#include "text/jinja/template.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

using Specials = Tokenizer::Specials;

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

OrderedJson encode(const Tokenizer& tokenizer, const OrderedJson& request) {
  const auto texts = request.at("texts").get<std::vector<std::string>>();
  const Specials specials = request.value("specials", false) ? Specials::Add : Specials::Omit;
  std::vector<std::vector<int32_t>> ids(texts.size());
  parallel_for(texts.size(), [&](size_t i) { ids[i] = tokenizer.encode(texts[i], specials); });
  return ids;
}

OrderedJson decode(const Tokenizer& tokenizer, const OrderedJson& request) {
  std::vector<std::string> texts;
  for (const auto& ids : request.at("ids")) {
    texts.push_back(tokenizer.decode(ids.get<std::vector<int32_t>>(), request.at("skip_special").get<bool>()));
  }
  return texts;
}

OrderedJson locate(const Tokenizer& tokenizer, const OrderedJson& request) {
  Span span{request.at("begin").get<size_t>(), request.at("end").get<size_t>()};
  tokenizer.encode_spans(request.at("text").get<std::string>(), {&span, 1});
  return {span.begin, span.end};
}

OrderedJson time_tokenizer(const fs::path& folder, const OrderedJson& request) {
  const auto texts = request.at("texts").get<std::vector<std::string>>();
  const double start = cpu_seconds();
  const auto tokenizer = load_tokenizer(folder);
  const double loaded = cpu_seconds();
  for (const std::string& text : texts) tokenizer->encode(text, Specials::Add);
  return {{"load", loaded - start}, {"encode", cpu_seconds() - loaded}};
}

OrderedJson render_jinja(const OrderedJson& request) {
  const jinja::Value given = jinja::from_json(request.at("variables"));
  jinja::Dict variables = jinja::global_functions(0);
  for (const auto& [name, value] : given.dict().entries) variables.set(name, value);
  const jinja::Template parsed(request.at("source").get<std::string>(), "template");
  return parsed.render(variables, request.value("steps", jinja::kMaxSteps)).text;
}

OrderedJson match_regex(const OrderedJson& request) {
  const auto pattern = request.at("pattern").get<std::string>();
  const bool whole = request.at("whole");
  const Regex regex = whole ? Regex(pattern) : Regex::for_searching(pattern);
  OrderedJson found = OrderedJson::array();
  for (const std::string& text : request.at("texts").get<std::vector<std::string>>())
    found.push_back(whole ? regex.matches_whole(text) : regex.is_found_in(text));
  return found;
}

Conversation conversation(const OrderedJson& request) {
  return read_conversation({request.at("messages"), request.value("tools", OrderedJson())});
}

class Driver {
 public:
  explicit Driver(fs::path folder) : folder_(std::move(folder)) {}

  OrderedJson answer(const OrderedJson& request) {
    const auto call = request.at("call").get<std::string>();
    if (call == "encode") return encode(tokenizer(), request);
    if (call == "decode") return decode(tokenizer(), request);
    if (call == "locate") return locate(tokenizer(), request);
    if (call == "time") return time_tokenizer(folder_, request);
    if (call == "jinja") return render_jinja(request);
    if (call == "regex") return match_regex(request);
    if (call == "read") return OrderedJson::array({conversation(request).messages, conversation(request).tools});
    if (call == "template") return load_template(request);
    if (call == "render") return chat().render(conversation(request));
    if (call == "prompt") return chat().render_prompt(conversation(request));
    if (call == "end_of_turn") return chat().end_of_turn_id(tokenizer()).value_or(-1);
    if (call == "label") {
      const EncodedChat encoded = chat().encode(conversation(request), tokenizer());
      return {encoded.input_ids, encoded.labels};
    }
    ensure(call == "describe", "the call is known");
    return {{"eos", tokenizer().eos_id().value_or(-1)}, {"fingerprint", tokenizer().fingerprint()}};
  }

 private:
  const Tokenizer& tokenizer() {
    if (!tokenizer_) tokenizer_ = load_tokenizer(folder_);
    return *tokenizer_;
  }

  std::string load_template(const OrderedJson& request) {
    std::optional<fs::path> file;
    if (request.contains("file")) file = request["file"].get<std::string>();
    const ChatOptions options{
        file, request.value("now", std::time(nullptr)), {}, request.value("keep_reasoning", false)};
    return chat_.emplace(folder_, options).fingerprint();
  }

  const ChatTemplate& chat() { return chat_ ? *chat_ : chat_.emplace(folder_); }

  fs::path folder_;
  std::optional<ChatTemplate> chat_;
  std::unique_ptr<Tokenizer> tokenizer_;
};

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) try {
  using finetune::OrderedJson;
  finetune::ensure(argc == 2, "a folder is given");
  finetune::Driver driver(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    OrderedJson reply;
    try {
      reply["result"] = driver.answer(OrderedJson::parse(line));
    } catch (const finetune::Error& error) {
      reply["error"] = error.what();
    }
    std::cout << finetune::dump_json(reply) << '\n' << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
