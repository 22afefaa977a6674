#include <atomic>
#include <catch2/catch.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/regex.h"
#include "base/resources.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "support/scratch.h"

namespace finetune {

TEST_CASE("printable text cannot drive a terminal") {
  CHECK(printable("a\033[2Jb\r\n\t\xC2\x9B\xC3\xA9") == "a\\x1b[2Jb\\x0d\n\t\\x9b\xC3\xA9");
  CHECK(utf8_prefix("a\xC3\xA9", 2) == "a");
}

TEST_CASE("nearest suggests only close words") {
  CHECK(nearest("learning_rte", {"epochs", "learning_rate"}) == "learning_rate");
  CHECK_FALSE(nearest("zebra", {"epochs", "r"}));
}

TEST_CASE("sizes and times are formatted for people") {
  CHECK(format_bytes(3LL << 29) == "1.5 GiB");
  CHECK(format_duration(3723) == "1:02:03");
}

TEST_CASE("sha256 gives the standard's digest") {
  CHECK(sha256("abc") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST_CASE("a written file replaces the old one and leaves nothing aside") {
  const testing::Scratch scratch;
  const fs::path path = scratch.write("file", "old");
  write_file_parts(path, {"n", "ew"});
  CHECK(MappedFile(path).bytes() == "new");
  CHECK(std::distance(fs::directory_iterator(scratch.path()), {}) == 1);
  CHECK_THROWS_AS(write_file(scratch.path() / "missing/file", ""), MachineError);
  CHECK_THROWS_AS(read_file(scratch.path()), InputError);
}

TEST_CASE("a lock excludes others until it is dropped") {
  const testing::Scratch scratch;
  auto first = FileLock::try_acquire(scratch.path() / "lock");
  CHECK(first);
  CHECK_FALSE(FileLock::try_acquire(scratch.path() / "lock"));
  first.reset();
  CHECK(FileLock::try_acquire(scratch.path() / "lock"));
}

TEST_CASE("ordered JSON is parsed as the library parses it") {
  for (const char* text :
       {R"({"b": 0, "c": [1, -2, 0.5, {}, [[]]], "a": {"z": null, "y": true}, "b": "again", "": {}})", "7"})
    CHECK(parse_ordered_json(text, "a").dump() == OrderedJson::parse(text).dump());
  CHECK_THROWS_WITH(parse_ordered_json("{} x", "a"), Catch::StartsWith("a: not valid JSON"));
  CHECK_THROWS_WITH(parse_ordered_json(std::string(100000, '['), "a"), Catch::Contains("nested"));
}

TEST_CASE("broken and deep JSON is refused by name") {
  CHECK_THROWS_WITH(parse_json("{", "a.json"), Catch::StartsWith("a.json: not valid JSON"));
  CHECK_THROWS_WITH(parse_json(std::string(100000, '['), "a.json"), Catch::Contains("nested"));
  CHECK(parse_json("\"\\\"" + std::string(1000, '[') + "\"", "a.json").is_string());
}

TEST_CASE("a JSON value as text has no quotes around a string") {
  CHECK(json_as_text("a\"b") == "a\"b");
  CHECK(json_as_text(OrderedJson::parse(R"({"b": "x", "a": [1, null]})")) == R"({"b":"x","a":[1,null]})");
}

TEST_CASE("regular expressions are read as Python reads them") {
  const auto finds = [](const char* source, const char* text) {
    return Regex::for_searching(source).is_found_in(text);
  };
  CHECK(finds(R"((?P<letter>\w)(?P=letter))", "éé"));
  CHECK(finds("(?si)A.b$", "a\nb\n"));
  CHECK_FALSE(finds("^b|a.b", "a\nb"));
  CHECK_FALSE(finds("a++a", "aaa"));
  CHECK(finds("a.$", "a\xE2"));
  CHECK(finds("", ""));
  CHECK(Regex("q|q_proj", R"((?:.*\.)?)").matches_whole("layers.0.q_proj"));
  CHECK_FALSE(Regex("q|k").matches_whole("qk"));
  CHECK_FALSE(Regex("q").matches_whole("q\n"));
}

TEST_CASE("malformed and runaway regular expressions are refused") {
  CHECK_THROWS_AS(Regex("q_proj("), ConfigError);
  CHECK_THROWS_AS(Regex("q)|(k"), ConfigError);
  const std::string text = std::string(200, 'a') + "!";
  CHECK_THROWS_WITH(Regex(R"((.*)*(.*)*\d)").matches_whole("model.layers.0.mlp.up_proj"), Catch::Contains("steps"));
  CHECK_THROWS_WITH(Regex::for_searching("(a|aa)+$").is_found_in(text), Catch::Contains("nested repetition"));
  CHECK(Regex::for_tokenizer(R"((?<=\Ka))").find_all("aab").size() <= 3);
}

TEST_CASE("parallel_for runs every task and rethrows the first failure") {
  std::atomic<size_t> sum = 0;
  parallel_for(100, [&](size_t index) { sum += index; });
  CHECK(sum == 4950);
  const auto fail_from_seven = [](size_t index) {
    if (index >= 7) throw InputError("{}", index);
  };
  CHECK_THROWS_WITH(parallel_for(100, fail_from_seven), "7");
}

TEST_CASE("control groups limit cores and memory") {
  const testing::Scratch root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  CHECK(available_memory(root.path()) == 8192000);
  SECTION("version 2, on an ancestor") {
    root.write("proc/self/cgroup", "0::/job/step\n");
    root.write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
    root.write("sys/fs/cgroup/job/cpu.max", "50000 100000\n");
    root.write("sys/fs/cgroup/job/memory.max", "5000\n");
    root.write("sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 3000\n");
  }
  SECTION("version 1") {
    root.write("proc/self/cgroup", "3:cpu,cpuacct:/job\n2:memory:/job\n");
    root.write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "100000\n");
    root.write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
    root.write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000\n");
    root.write("sys/fs/cgroup/memory/job/memory.stat", "total_rss 1000\n");
  }
  CHECK(usable_cores(root.path()) == 1);
  CHECK(available_memory(root.path()) == 4000);
}

}  // namespace finetune
