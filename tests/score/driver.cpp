// Reads a JSON list of calls to lib/score, and prints the list of their results.

#include <iostream>

#include "score/answer_scores.h"
#include "score/statistics.h"
#include "score/text_scores.h"

namespace finetune {
namespace {

Json passages(const std::vector<Passage>& all) {
  Json list = Json::array();
  for (const auto& [text, differs] : all) list.push_back({text, differs});
  return list;
}

Json answer(const Json& call) {
  if (call.contains("expected")) {
    const std::string expected = call["expected"];
    const std::string response = call["response"];
    const Difference difference = find_difference(expected, response);
    return {{"scores", score_answer(expected, response)},
            {"difference", Json::array({passages(difference.expected), passages(difference.response)})}};
  }
  Observations values;
  for (const Json& pair : call["values"]) values.add(pair[0], pair[1]);
  return {{"interval", interval_of(values, call.value("bounded", false))}, {"p_value", p_value_of(values)}};
}

}  // namespace
}  // namespace finetune

int main() try {
  finetune::Json results;
  for (const finetune::Json& call : finetune::Json::parse(std::cin)) results.push_back(finetune::answer(call));
  std::cout << results;
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
