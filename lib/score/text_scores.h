#pragma once

#include <string_view>
#include <vector>

// How near a text is to the expected text. The scores run from 0 to 1.
namespace finetune {

// sacreBLEU's sentence-level chrF with its defaults, divided by 100.
double chrf(std::string_view expected, std::string_view response);

// rouge-score's F-measure for rougeL, without stemming. Its words have only the letters a to z and digits.
double rouge_l(std::string_view expected, std::string_view response);

// A run of one text, which the other text has too or lacks.
struct Passage {
  std::string_view text;
  bool differs;
};

struct Difference {
  std::vector<Passage> expected;
  std::vector<Passage> response;
};

// Compares word by word, and other characters one by one.
Difference find_difference(std::string_view expected, std::string_view response);

}  // namespace finetune
