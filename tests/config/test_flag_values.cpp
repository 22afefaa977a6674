#include "finetune/flag_values.h"
#include "sample.h"

namespace finetune::testing {

TEST_CASE("times are seconds, a number with its unit, or a clock") {
  CHECK(parse_duration("0.5") == 0.5);
  CHECK(parse_duration("90m") == 5400);
  CHECK(parse_duration("1.5h") == 5400);
  CHECK(parse_duration("1:30:00") == 5400);
  CHECK(parse_duration("2:03") == 123);
  for (const char* bad : {"", "0", "-5", "h", "2w", "1:60", "1:2:3:4", "1::2", "nan"}) {
    CHECK_THROWS_AS(parse_duration(bad), ConfigError);
  }
}

}  // namespace finetune::testing
