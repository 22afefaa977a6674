#include "ops/matmul.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <fmt/ranges.h>

#include <bit>

#include "base/log.h"
#include "ops/streams.h"

namespace finetune::ops {
namespace {

using cublaslt::Algorithm;
using cublaslt::Matmul;

constexpr int64_t kMostFp8Columns = 1 << 18;
constexpr int64_t kLibTorchWorkspaceBytes = 33 << 20;  // for LibTorch's cuBLAS, which the references call
constexpr int64_t kGpuReferenceBlock = 1024;

struct Workspace {
  Tensor bytes;
  Tensor ones;  // the weight's side of an FP8 matmul's scales
};

// Matmuls all run on one stream. The tensors are never freed, as CUDA may be gone when statics are destroyed.
const Workspace& workspace_on(at::Device device) {
  static const auto& only = *new Workspace{at::empty({cublaslt::kWorkspaceBytes}, at::device(device).dtype(at::kByte)),
                                           at::ones({kMostFp8Columns}, at::device(device).dtype(at::kFloat))};
  return only;
}

bool is_transposed(const Tensor& tensor) { return tensor.stride(-1) != 1; }

cublaslt::Matmul::Operand stored(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const Tensor rows = is_transposed(tensor) ? tensor.mT() : tensor;
  if (rows.dim() == 2) return {matrix(rows)};
  return {matrix(rows[0]), rows.size(0) > 1 ? rows.stride(0) : 0};
}

void multiply_in_float32(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha,
                         int64_t depth) {
  Tensor result = out.scalar_type() == at::kFloat ? out : at::empty(out.sizes(), out.options().dtype(at::kFloat));
  for_chunks(a.size(1), depth, [&](RowRange terms) {
    const bool adds = terms.first == 0 && addend.defined();
    at::addmm_out(result, adds ? addend.to(at::kFloat) : result, terms.columns(a).to(at::kFloat),
                  terms(b).to(at::kFloat),
                  /*beta=*/adds || terms.first > 0 ? 1 : 0, alpha);
  });
  if (!result.is_same(out)) out.copy_(result);
}

// Calls body(MatmulCall) for each matmul of a batch.
template <typename Body>
void for_batch(const MatmulCall& call, Body body) {
  const auto& [a, b, out, addend, alpha, row_scales] = call;
  if (out.dim() == 2) return body(call);
  for (int64_t i = 0; i < out.size(0); ++i) body({a[i], b[i], out[i], addend.defined() ? addend[i] : addend, alpha});
}

void multiply_on_cpu(const MatmulCall& call) {
  // bfloat16 holds any FP8 number exactly.
  const Tensor a = call.a.element_size() == 1 ? call.a.to(at::kBFloat16) : call.a;
  const Tensor b = call.b.element_size() == 1 ? call.b.to(at::kBFloat16) : call.b;
  const auto factor = [](const Tensor& x) { return simd::Factor{stored(x), is_transposed(x)}; };
  simd::cpu().matmul({factor(a), factor(b), matrix(call.out), matrix(call.addend), static_cast<float>(call.alpha)});
}

std::string shapes_of(const MatmulCall& call) {
  return fmt::format("{} x {} by {} x {}", call.a.size(-2), call.a.size(-1), call.b.size(-2), call.b.size(-1));
}

ProfiledOp profile_of(const MatmulCall& call) {
  if (!Profile::wanted()) return ProfiledOp("matmul");  // saves formatting the name
  const std::string batch = call.a.dim() == 3 ? fmt::format(", {} at once", call.a.size(0)) : "";
  return ProfiledOp("matmul {}, {}{}{}", shapes_of(call), c10::toString(call.a.scalar_type()), batch,
                    call.row_scales.defined() ? ", scaled" : "");
}

bool run_with(const Matmul& matmul, const Algorithm& algorithm, at::Device device) {
  return cublaslt::run(matmul, algorithm, workspace_on(device).bytes.data_ptr(), current_stream(device));
}

bool launch(const MatmulCall& call) {
  ensure(call.a.size(-1) == call.b.size(-2) && call.a.dtype() == call.b.dtype(), "a matmul's factors agree");
  if (MatmulTuner::current != nullptr) MatmulTuner::current->tune(call);
  return MatmulAlgorithms::of_process().run(call.for_cublaslt(), call.out.device());
}

int64_t next_power_of_two(int64_t size) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))); }

// Only attention has batches. Its key counts are multiples of 256, and so can be rounded up without changing alignment.
Matmul largest_batched(Matmul matmul) {
  for (Matmul::Operand* matrix : {&matmul.a, &matmul.b, &matmul.addend, &matmul.out}) {
    for (int64_t* size : {&matrix->rows, &matrix->columns, &matrix->stride}) {
      if (*size > 0 && *size % 256 == 0) *size = next_power_of_two(*size);
    }
    matrix->batch_stride = std::max(matrix->batch_stride, matrix->rows * matrix->stride);
  }
  return matmul;
}

// The tokens are the rows of `a` as stored: the result's rows, or with a transposed `a` the summed dimension. The
// tokens are never the contiguous dimension, so their number does not affect alignment.
bool has_tokens(const Matmul& matmul) { return matmul.batch == 1 && !(matmul.transpose_a && matmul.transpose_b); }

Matmul with_tokens(Matmul matmul, int64_t tokens) {
  matmul.a.rows = tokens;
  (matmul.transpose_a ? matmul.b : matmul.out).rows = tokens;
  if (!matmul.transpose_a && matmul.addend.data != nullptr) matmul.addend.rows = tokens;
  return matmul;
}

Matmul largest_of_kind(const Matmul& matmul) {
  if (has_tokens(matmul)) return with_tokens(matmul, next_power_of_two(matmul.a.rows));
  return matmul.batch > 1 ? largest_batched(matmul) : matmul;
}

constexpr int64_t kProbes = 4;
constexpr size_t kMostTimed = 4;
constexpr size_t kMostTimedAccumulatingFast = 2;
constexpr double kClearlyFaster = 0.98;  // below this share of the time, an algorithm overrides cuBLASLt's order
constexpr double kWorthFewerBits = 0.95;

// Algorithms with fast accumulation come last, and only a winning one is kept.
void put_fastest_first(const MatmulCall& call, std::vector<Algorithm>& algorithms) {
  std::vector<std::function<void()>> rivals;
  for (const Algorithm& algorithm : algorithms)
    rivals.emplace_back([&] { run_with(call.for_cublaslt(), algorithm, call.out.device()); });
  const std::vector<double> seconds = seconds_on_gpu(call.out.device(), rivals);
  size_t best = 0;
  for (size_t i = 1; i < algorithms.size(); ++i) {
    const bool loses_bits = algorithms[i].fast_accumulation && !algorithms[best].fast_accumulation;
    if (seconds[i] < seconds[best] * (loses_bits ? kWorthFewerBits : kClearlyFaster)) best = i;
  }
  const Algorithm fastest = algorithms[best];
  algorithms.erase(algorithms.begin() + static_cast<std::ptrdiff_t>(best));
  std::erase_if(algorithms, [](const Algorithm& other) { return other.fast_accumulation; });
  algorithms.insert(algorithms.begin(), fastest);
}

// Freivalds' check: for a few random vectors v, (a b) v must equal a (b v). The reference implementation computes
// a (b v) in time proportional to the matrices' sizes, so a matmul can be checked at its full size.
class Probe {
 public:
  explicit Probe(const MatmulCall& call) : call_(call) {
    // The error is relative to the largest value. Four values are all small by chance once in a few thousand matmuls.
    const int64_t probes = call.out.size(-2) == 1 ? 2 * kProbes : kProbes;
    vectors_ = at::randn({call.out.size(-1), probes}, at::detail::createCPUGenerator(1));
    vectors_ = vectors_.div_(std::sqrt(call.out.size(-1))).to(call.out.device());
    if (call.out.dim() == 3) vectors_ = vectors_.expand({call.out.size(0), -1, -1});
    expected_ = times(call.a, times(call.b, vectors_)).mul_(accumulates() ? 2 * call.alpha : call.alpha);
    if (call.row_scales.defined()) expected_.mul_(call.row_scales.unsqueeze(1));
    if (call.addend.defined() && !accumulates()) expected_.add_(times(call.addend, vectors_));
  }

  // Inputs that are not finite, or results near the ends of float16's range, say nothing about an algorithm.
  bool can_judge() const {
    const auto largest = expected_.abs().max().item<double>();
    return call_.out.scalar_type() == at::kHalf ? largest > 0x1p-14 && largest < 0x1p10 : std::isfinite(largest);
  }

  // Returns up to `most` candidates that agree with the reference. Bans the candidates found to disagree.
  std::vector<Algorithm> check(const std::vector<Algorithm>& candidates, size_t most,
                               std::vector<CheckResult>& failures) const {
    MatmulAlgorithms& algorithms = MatmulAlgorithms::of_process();
    std::vector<Algorithm> sound;
    for (const Algorithm& candidate : candidates) {
      if (sound.size() == most) break;
      if (algorithms.banned.contains(candidate.configuration) || !run(candidate)) continue;
      if (const CheckResult result = judge(candidate.configuration); result.passed()) {
        algorithms.passed.insert(candidate.configuration);
        sound.push_back(candidate);
      } else if (!candidate.fast_accumulation) {  // fast accumulation may lose too much of a long sum, without a fault
        algorithms.ban(candidate.configuration);
        failures.push_back(result);
      }
    }
    return sound;
  }

 private:
  bool accumulates() const { return call_.addend.defined() && call_.addend.data_ptr() == call_.out.data_ptr(); }

  // A matmul that adds to its result is run twice, starting from zero. False if the algorithm does not suit the matmul.
  bool run(const Algorithm& algorithm) const {
    const auto once = [&] { return run_with(call_.for_cublaslt(), algorithm, call_.out.device()); };
    call_.out.fill_(accumulates() ? 0 : NAN);
    return once() && (!accumulates() || once());
  }

  // FP8 tensor cores keep fewer bits of their sums than float32, but no fewer than a bfloat16 result has.
  CheckResult judge(const cublaslt::Configuration& configuration) const {
    const Tensor& a = call_.a;
    return {fmt::format("matmul ({}, cuBLASLt's algorithm {} in configuration {})", shapes_of(call_),
                        configuration.family, fmt::join(configuration.settings, "-")),
            relative_error(times(call_.out, vectors_), expected_),
            tolerance_in_a_run(a.element_size() == 1 ? at::kBFloat16 : a.scalar_type())};
  }

  static Tensor times(const Tensor& matrix, const Tensor& vectors) {
    std::vector<int64_t> shape = matrix.sizes().vec();
    shape.back() = vectors.size(-1);
    Tensor result = at::empty(shape, vectors.options());
    MatmulCall{matrix, vectors, result}.run_reference();
    return result;
  }

  const MatmulCall& call_;
  Tensor vectors_;
  Tensor expected_;
};

}  // namespace

cublaslt::Matmul MatmulCall::for_cublaslt() const {
  Matmul matmul{stored(a), is_transposed(a), stored(b), is_transposed(b), stored(addend), stored(out)};
  matmul.batch = out.dim() == 3 ? out.size(0) : 1;
  matmul.alpha = static_cast<float>(alpha);
  matmul.row_scales = raw(row_scales);
  if (row_scales.defined()) matmul.column_scales = raw(workspace_on(out.device()).ones);
  return matmul;
}

// The memory plan has no space for float32 copies of whole matrices, so a GPU works in blocks.
void MatmulCall::run_reference() const {
  if (out.dim() == 3) return for_batch(*this, [](const MatmulCall& one) { one.run_reference(); });
  const int64_t block = out.is_cuda() ? kGpuReferenceBlock : INT32_MAX;
  for_chunks(out.size(0), 2 * block, [&](RowRange rows) {
    for_chunks(out.size(1), 2 * block, [&](RowRange part) {
      multiply_in_float32(rows(a), part.columns(b), part.columns(rows(out)), part.columns(rows(addend)), alpha, block);
    });
  });
}

void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha) {
  ensure_alike(out, {addend});
  ensure(a.size(-2) == out.size(-2) && b.size(-1) == out.size(-1), "a matmul's result has its factors' shape");
  const MatmulCall call{a, b, out, addend, alpha};
  if (out.is_meta()) return;
  if (runs_cpu_kernels(out.device())) return for_batch(call, multiply_on_cpu);
  const ProfiledOp profiled = profile_of(call);
  if (!runs_gpu_kernels(out.device())) return call.run_reference();
  if (launch(call)) return;
  MatmulAlgorithms& known = MatmulAlgorithms::of_process();
  const auto suspect = [&](const Algorithm& x) { return !known.trusts(x) && !known.banned.contains(x.configuration); };
  if (std::ranges::none_of(known.candidates(call.for_cublaslt()), suspect)) {
    throw MachineError(
        "cuBLASLt has no sound algorithm for a matmul of {} in {} on this GPU. Try another trainer.precision; or set "
        "trainer.kernels: plain, which is slow.",
        shapes_of(call), c10::toString(a.scalar_type()));
  }
  // The self-check never met this kind, so the matmul is small. Checking a suspect now would overwrite the addend.
  if (static bool warned = false; !std::exchange(warned, true)) {
    log::warning(
        "cuBLASLt offers a matmul of {} only a family of algorithms that has given wrong results on this GPU. Such "
        "matmuls run in float32 instead, which is slower. Try another driver.",
        shapes_of(call));
  }
  call.run_reference();
}

bool try_scaled_matmul(const Operand& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha) {
  ensure_alike(out, {addend});
  if (!runs_gpu_kernels(out.device()) || out.size(1) > kMostFp8Columns ||
      reinterpret_cast<uintptr_t>(a.scales.data_ptr()) % 16 != 0)
    return false;
  const MatmulCall call{a.fp8, b, out, addend, alpha, a.scales};
  if (MatmulAlgorithms::of_process().candidates(call.for_cublaslt()).empty()) return false;
  const ProfiledOp profiled = profile_of(call);
  return launch(call);
}

void reserve_matmul_workspace(at::Device device) {
  const Tensor square = workspace_on(device).ones.narrow(0, 0, 64).view({8, 8});
  square.mm(square);
}

int64_t matmul_workspace_bytes() { return cublaslt::kWorkspaceBytes + (4 * kMostFp8Columns) + kLibTorchWorkspaceBytes; }

MatmulAlgorithms& MatmulAlgorithms::of_process() {
  static MatmulAlgorithms algorithms;
  return algorithms;
}

MatmulAlgorithms::Kind MatmulAlgorithms::kind_of(const Matmul& matmul) {
  const Matmul largest = largest_of_kind(matmul);
  Kind kind{largest.transpose_a, largest.transpose_b, largest.row_scales != nullptr, largest.batch,
            largest.addend.data == largest.out.data};
  size_t next = 5;
  for (const Matmul::Operand& matrix : {largest.a, largest.b, largest.addend, largest.out}) {
    kind[next++] = matrix.rows;
    kind[next++] = matrix.columns;
    kind[next++] = matrix.stride;
    kind[next++] = (static_cast<int64_t>(matrix.dtype) * 32) + cublaslt::alignment_of(matrix);
  }
  return kind;
}

void MatmulAlgorithms::ban(const cublaslt::Configuration& configuration) {
  banned.insert(configuration);
  std::erase_if(by_kind, [&](const auto& kind) { return !kind.second.empty() && !trusts(kind.second.front()); });
}

bool MatmulAlgorithms::trusts(const Algorithm& algorithm) const {
  const cublaslt::Configuration& own = algorithm.configuration;
  if (banned.contains(own)) return false;
  return passed.contains(own) || std::ranges::count(banned, own.family, &cublaslt::Configuration::family) == 0;
}

// cuBLASLt's suggestions may all be split-K forms of one suspect family. Denying it a workspace yields other families.
std::vector<Algorithm> MatmulAlgorithms::suggestions(const Matmul& matmul) const {
  const auto trusted = [&](const Algorithm& algorithm) { return trusts(algorithm); };
  std::vector<Algorithm> all = cublaslt::suggest(matmul, {});
  if (std::ranges::none_of(all, trusted))
    std::ranges::copy(cublaslt::suggest(matmul, {.workspace = false}), std::back_inserter(all));
  std::erase_if(all, [&](const Algorithm& algorithm) { return banned.contains(algorithm.configuration); });
  std::ranges::stable_partition(all, trusted);
  return all;
}

std::vector<Algorithm>& MatmulAlgorithms::candidates(const Matmul& matmul) {
  const Kind kind = kind_of(matmul);
  if (const auto found = by_kind.find(kind); found != by_kind.end()) return found->second;
  const Matmul largest = largest_of_kind(matmul);
  std::vector<Algorithm>& algorithms = by_kind[kind] = suggestions(largest);
  // A later micro-batch's last chunk will have fewer tokens, so the smaller kinds are queried now too.
  if (has_tokens(largest) && largest.a.rows > 1) candidates(with_tokens(largest, largest.a.rows / 2));
  return algorithms;
}

bool MatmulAlgorithms::run(const Matmul& matmul, at::Device device) {
  const auto runs = [&](const Algorithm& each) { return trusts(each) && run_with(matmul, each, device); };
  if (std::ranges::any_of(candidates(matmul), runs)) return true;
  // An algorithm may refuse fewer tokens than it was suggested for. A scaled matmul's caller has its own fallback.
  return matmul.row_scales == nullptr && std::ranges::any_of(suggestions(matmul), runs);
}

void MatmulTuner::tune(const MatmulCall& call) {
  const Matmul matmul = call.for_cublaslt();
  const MatmulAlgorithms::Kind kind = MatmulAlgorithms::kind_of(matmul);
  MatmulAlgorithms& algorithms = MatmulAlgorithms::of_process();
  if (!tuned_.insert(kind).second) return;
  const std::vector<Algorithm> candidates = algorithms.candidates(matmul);  // a copy, as a ban may drop the list
  if (candidates.empty()) return;
  const Probe probe(call);
  if (!probe.can_judge()) return;

  const bool times = clock_.seconds() < seconds_;
  const size_t most = times ? kMostTimed : 1;
  const auto ask = [&](cublaslt::Query query) { return cublaslt::suggest(largest_of_kind(matmul), query); };
  std::vector<Algorithm> sound = probe.check(candidates, most, failures_);
  if (sound.empty()) sound = probe.check(ask({.workspace = false}), most, failures_);
  if (times && !sound.empty() && call.a.scalar_type() == at::kFloat8_e4m3fn) {
    std::ranges::copy(probe.check(ask({.fast_accumulation = true}), kMostTimedAccumulatingFast, failures_),
                      std::back_inserter(sound));
  }
  if (sound.size() > 1) put_fastest_first(call, sound);
  if (seconds_ > 0) algorithms.by_kind[kind] = sound;  // an untimed check must not change the choice
  call.out.zero_();
}

}  // namespace finetune::ops
