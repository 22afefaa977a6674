#include <catch2/catch.hpp>
#include <cmath>

#include "objective/numbers.h"

namespace finetune {

TEST_CASE("the last number is read whole") {
  const auto [text, value] = GENERATE(table<const char*, double>({{"1 or -1,234.50.", -1234.5},
                                                                  {"3-4", 4},
                                                                  {"about .5", 0.5},
                                                                  {"wait...5", 5},
                                                                  {"1,2345", 2345},
                                                                  {"\u22125", -5},
                                                                  {"1.5e-3", 0.0015},
                                                                  {"2 eggs", 2},
                                                                  {"3/2", 1.5},
                                                                  {"-3 / 2", -1.5},
                                                                  {"2/6", 1.0 / 3},
                                                                  {"1 1/3", 4.0 / 3},
                                                                  {"1\u00bd", 1.5},
                                                                  {"-\u00bd", -0.5},
                                                                  {"7 3/2", 1.5},
                                                                  {"on 1/30/2024", 2024},
                                                                  {"\\frac{7}{4}", 1.75},
                                                                  {"-\\dfrac12", -0.5},
                                                                  {"\\boxed{\\frac{-1}{4}}", -0.25},
                                                                  {"2\\frac{1}{2}", 2.5},
                                                                  {"1{,}000", 1000},
                                                                  {"\uff14\uff12", 42},
                                                                  {"x^2 = 9", 9}}));
  CAPTURE(text);
  CHECK(last_number(text) == value);
}

TEST_CASE("a part of an expression equals no number") {
  const char* text =
      GENERATE("2^3", "10^{-2}", "\\sqrt{2}", "\\frac{\\pi}{2}", "\\frac{1}{\\sqrt{2}}", "1/0", "\\frac{1");
  CAPTURE(text);
  CHECK(std::isnan(last_number(text).value_or(0)));
  CHECK_FALSE(last_number("none"));
}

}  // namespace finetune
