#include <catch2/catch.hpp>

#include "base/error.h"
#include "data/read/readers.h"

namespace finetune {
namespace {

using namespace std::string_literals;

// The columns q and a, as "q|a/" for each row, with ~ for a missing cell; or the error's message.
std::string read_qa(const std::string& bytes, const std::optional<std::string>& encoding = {}) {
  log::set_level(log::Level::Error);
  Table table({{"q"}, {"a"}});
  Notices notices;
  try {
    read_rows(bytes, "f", table, notices, encoding);
    table.require("q", "the test");
    table.require("a", "the test");
  } catch (const InputError& error) {
    return error.what();
  }
  std::string text;
  for (int64_t row = 0; row < table.size(); ++row) {
    for (const size_t column : {0, 1}) {
      text += table.at(row, column).missing() ? "~" : table.at(row, column).text;
      text += column == 0 ? '|' : '/';
    }
  }
  return text;
}

std::string widened(const std::string& latin1, bool big_endian) {
  std::string wide;
  for (const char letter : latin1) wide += big_endian ? std::string{'\0', letter} : std::string{letter, '\0'};
  return wide;
}

}  // namespace

TEST_CASE("files as people save them give the same rows") {
  const std::string latin1 = "q,a\n\"\xE9,\nx\",007\n1.50,\n";
  const std::vector<std::string> files = {
      "q,a\n\"é,\nx\",007\n1.50,",
      "\uFEFFq;a\r\n\"é,\r\nx\";007\r\n1.50;\r\n",
      "q,a\r\n\"é,\nx\",007\r\n1.50,\"\"\r\n",
      "q\ta\r\"é,\rx\"\t007\r1.50\t\r",
      "sep=:\nq:a\n\"é,\nx\":007\n1.50:\n",
      "\"My data, 2024\n\nQ\n\n Q ,\u00A0A,,\n\n\"é,\nx\",007,,\n,,,\n1.50,\n\n",
      "[Export]\n,a,q\n0,007, \"é,\nx\" \n,a,q\n1,,1.50\n",
      "q, a\n\"é,\nx\", 007\n1.50, \n",
      "\xFF\xFE" + widened(latin1, false),
      "\xFE\xFF" + widened(latin1, true),
      R"([{"q": "\u00e9,\nx", "a": "007"}, {"q": 1.50, "a": null},])",
      "{\"Q \": \"é,\\nx\", \"a\": \"007\"}\r\n\r\n{\"a\": NaN,\n \"q\": 1.50}",
      R"({"version": 1, "tags": [{"z": 1}], "data": [{"q": "é,\nx", "a": "007"}, {"q": 1.50}]})",
      R"({"q": {"0": "é,\nx", "1": 1.50}, "a": {"0": "007", "1": null}})",
      R"({"q": ["é,\nx", 1.50], "a": ["007", null]})"};
  for (const std::string& file : files) {
    INFO(file);
    CHECK(read_qa(file) == "é,\nx|007/1.50|~/");
  }
}

TEST_CASE("preprocessing.encoding is for files that are not UTF-8 and have no byte-order mark") {
  const std::string polish = "q,a\n\xA3odzi,\xEA\n";
  CHECK(read_qa(polish, "CP1250") == "Łodzi|ę/");
  CHECK_THAT(read_qa(polish), Catch::Contains("line 2: byte 0xA3") && Catch::Contains("preprocessing.encoding"));
  CHECK(read_qa("q,a\nŁodzi,ę\n", "CP1250") == "Łodzi|ę/");
  CHECK(read_qa("\xFF\xFE" + widened("q,a\n\xE9,1\n", false), "CP1250") == "é|1/");
  CHECK(read_qa(widened("q,a\nx,1\n", true), "UTF-16BE") == "x|1/");
  CHECK(read_qa("q,a\n1,\xEA", "CP1258") == "1|ê/");  // whose converter holds a letter back for an accent
  CHECK_THAT(read_qa("q,a\n\x81,1\n", "CP1250"), Catch::Contains("line 2: the text is not valid CP1250"));
}

TEST_CASE("a quote that swallows rows is refused, and prose of several lines is not") {
  for (const char* file : {"q,a\n1,\"To be\n2,b\n\n3,15\"\n4,c\n", "q;a\n\"To be;1\n15\";2\n",
                           "q\ta\n1\t\"x, y\n2\t15\"\n", "q,a,z\n\"a, b\",\"To be,1\nc,15\",2\n"}) {
    CHECK_THAT(read_qa(file), Catch::Contains("f, line 2: a quote opens a cell that swallows"));
  }
  CHECK(read_qa("q,a\n1,\"Dear Bo\nThanks, Al\"\n") == "1|Dear Bo\nThanks, Al/");
  CHECK(read_qa("q,a\n\"Dear Bo,\nThanks\",1\n") == "Dear Bo,\nThanks|1/");
  std::string sums = "q,a\n1,\"Total:\n1,000\"\n";
  for (int row = 0; row < 10; ++row) sums += "2,\"Total:\n999\"\n";
  CHECK(read_qa(sums).starts_with("1|Total:\n1,000/"));
}

TEST_CASE("quotes are read as they were meant") {
  CHECK(read_qa("q,a\n5\" nail,\"say \"\"hi\"\" \\\"\n") == "5\" nail|say \"hi\" \\/");
  CHECK(read_qa("q,a\n\"say \\\"hi\\\"\",b\n") == "say \"hi\"|b/");
  CHECK(read_qa("q\ta\n\"Hi\" she said\t\"b\"\n") == "\"Hi\" she said|\"b\"/");
}

TEST_CASE("a cell's own spaces and lines are left alone") {
  CHECK(read_qa("q, a\n1, 2\n3,4\n") == "1| 2/3|4/");
  CHECK(read_qa("q, a\n1,\" 2\"\n3, 4\n") == "1| 2/3|4/");
  CHECK(read_qa("q,a\n1, 2\n") == "1| 2/");
  CHECK(read_qa("q,z\n\"\nq,a\n\",1\n").starts_with("f: no column 'a'"));
}

TEST_CASE("nested JSON cells do not depend on the file's spacing") {
  CHECK(read_qa("{\"q\":{\"k\" :[1e3,\n true,\"\\u00e9\\n\"]},\"a\":\"\\ud83d\\ude00\"}") ==
        "{\"k\": [1e3, true, \"é\\n\"]}|😀/");
}

TEST_CASE("a fault is named by file and line") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"q,a\n\"1\n2\",3\n4,5,6\n", "f, line 4: 3 cells, but the header on line 1 has 2"},
      {"q,a\n1,2\n3\n", "f, line 3: 1 cells"},
      {"q,a\n1,2\n3,\"4\n5,6\n", "f, line 3: a quote opens"},
      {"q,a\n\"1\"2,3\n", "f, line 2: text follows"},
      {"q,a,a\n1,2,3\n", "f, line 1: both 'a' and 'a'"},
      {"x;y\n1;2;3\n", "f: no column 'q', which the test needs. Its columns are 'x', 'y'."},
      {R"({"messages": []})", "f: no column 'q', which the test needs. Its columns are 'messages'. To train on conv"},
      {"q,a\né,1\n\xFF,2\n", "f, line 3: byte 0xFF is not UTF-8"},
      {"q,a\n\xEF\xF0\xE8\xE2\xE5\xF2,1\n", "f, line 2: byte 0xEF is not UTF-8"},
      {"q,a\n1,\0\n"s, "f, line 2: a zero byte"},
      {"{\"q\": 1}\n{\"q\": 1\n{\"q\": 1}", "f, line 2: expected ',' or '}'"},
      {"{\"q\": 1}\n{\"q\": \"cut\n{\"q\": 1}", "f, line 2: expected a closing quote"},
      {"[{\"q\": 1},\n7]", "f, line 2: expected an object"},
      {R"({"q": 007})", "f, line 1: expected a value"},
      {R"({"q": "\ud83d"})", "f, line 1: expected the other half"},
      {R"({"q": "C:\x"})", "f, line 1: expected an escape"},
      {R"({"q": [1, 2], "a": [1]})", "f, line 1: the columns 'q' and 'a' do not have the same rows"},
      {"{\"q\": " + std::string(100'000, '['), "f, line 1: expected at most 128 levels"},
      {"q,a\n" + std::string(kMaxColumns, ','), "f, line 2: more than 100000 columns"},
      {"q,a" + std::string(kMaxColumns, ',') + "\n1,2\n", "f, line 1: more than 100000 columns"},
      {"x;y" + std::string(kMaxColumns, ';') + "q;a\n", "f, line 1: more than 100000 columns"},
      {"```csv\nq,a\n1,2\n```\n", "f, line 1: a Markdown fence"},
      {"{\"q\": 1}\n// exported\n{\"q\": 2}", "f, line 2: a comment"},
      {widened("q,a\n1,2\n", false), "f, line 1: a zero byte"},
      {"PK\x03\x04", "f: this is an Excel"}};
  for (const auto& [file, message] : cases) CHECK(read_qa(file).substr(0, message.size()) == message);
}

TEST_CASE("gzip does not decompress past the limit") {
  const std::string thousand_letters =
      "\x1F\x8B\x08\x00\x00\x00\x00\x00\x02\x03\xAB\xA8\x18\x05\xA3\x60\x14\x0C\x77\x00\x00\xE6\xC9\x41\x3B\xE8\x03\x00\x00"s;
  CHECK(gunzip(thousand_letters, "f", 1000) == std::string(1000, 'x'));
  CHECK_THROWS_AS(gunzip(thousand_letters, "f", 999), InputError);
}

}  // namespace finetune
