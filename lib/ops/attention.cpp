#include "ops/attention.h"

#include <numeric>
#include <set>

#include "kernels/attention.h"
#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

constexpr int64_t kMostBatchTokens = 16384;
constexpr int64_t kLongRow = 4096;
constexpr int64_t kShortestCudnnRow = 256;
constexpr size_t kMostEqualShapes = 16;
constexpr int64_t kMostCpuBatchTokens = 1024;
constexpr int64_t kMostPrefixCopies = 8;
constexpr int64_t kMostAncestorRows = 256;

// On a GPU the plain method takes a whole micro-batch at once, since more launches would cost more than the memory.
int64_t most_batch_tokens(const AttentionSetup& setup, int64_t budget) {
  if (setup.method == AttentionMethod::Cpu) return std::min(budget, kMostCpuBatchTokens);
  if (setup.method == AttentionMethod::Plain && setup.device == at::kCUDA) return budget;
  return std::min(budget, kMostBatchTokens);
}

// What a batch of several rows may allocate: enough for a micro-batch whose rows are neither tiny nor very unequal.
int64_t most_batch_bytes(const AttentionSetup& setup, int64_t budget) {
  const int64_t tokens = most_batch_tokens(setup, budget);
  const int64_t rows = std::clamp<int64_t>(tokens / 64, 1, 64);
  return call_bytes(setup, {rows, tokens, 2 * tokens / rows});
}

// cuDNN is the fastest method, but builds a plan for each new shape. So long rows are padded to a few lengths, and
// equal rows use cuDNN only for the first few shapes.
bool suits_cudnn(std::span<const int64_t> lengths, bool equal_rows) {
  static std::set<std::pair<size_t, int64_t>> shapes;
  if (lengths.size() == 1 && lengths[0] >= kLongRow) return true;
  if (!equal_rows || lengths[0] < kShortestCudnnRow) return false;
  const std::pair shape{lengths.size(), lengths[0]};
  if (shapes.size() < kMostEqualShapes) shapes.insert(shape);
  return shapes.contains(shape);
}

// Whether several rows may be one call.
bool fits_a_batch(const AttentionSetup& setup, const CallSize& size, int64_t budget) {
  return size.tokens <= most_batch_tokens(setup, budget) && call_bytes(setup, size) <= most_batch_bytes(setup, budget);
}

// How many of the first rows make a batch.
size_t count_batch(const AttentionSetup& setup, std::span<const int64_t> lengths, int64_t budget, bool equal_rows) {
  CallSize size{1, lengths[0], lengths[0]};
  for (const int64_t length : lengths.subspan(1)) {
    const CallSize grown{size.rows + 1, size.tokens + length, std::max(size.longest, length)};
    const bool stands_alone = setup.cudnn && grown.longest >= kLongRow && !equal_rows;
    if (stands_alone || !fits_a_batch(setup, grown, budget)) break;
    size = grown;
  }
  return size.rows;
}

// Under a window each query sees another part of its ancestors, which the GPU's libraries cannot express.
AttentionSetup for_ancestors(AttentionSetup setup, bool windowed) {
  if (windowed && setup.method != AttentionMethod::Cpu) setup.method = AttentionMethod::Plain;
  setup.cudnn = false;
  return setup;
}

// The most keys in a call to ancestors that has several rows. The plain method gets fewer, because it multiplies a
// chunk of queries by the keys of every row that the chunk touches.
int64_t most_ancestor_keys(const AttentionSetup& setup, int64_t budget) {
  const int64_t tokens = most_batch_tokens(setup, budget);
  return setup.method == AttentionMethod::Plain ? std::min<int64_t>(tokens, 1024) : tokens;
}

// A library's backward pass has a block for each head and each 64 or 128 keys of a row, so a short prefix would leave
// most of the GPU idle. The queries are therefore cut into equal pieces, each with its own copy of the prefix.
int64_t count_prefix_copies(const AttentionSetup& setup, int64_t queries, int64_t keys) {
  if (setup.method == AttentionMethod::Plain || setup.method == AttentionMethod::Cpu) return 1;
  return std::clamp<int64_t>(std::min(queries / std::max<int64_t>(keys, 128), 1024 / keys), 1, kMostPrefixCopies);
}

// Makes `whole` the attention over its own keys and the keys of `other`. Here `out` is [tokens, heads * head size].
void merge_attention(const Attended& other, const Attended& whole) {
  ensure_alike(whole.out, {other.out});
  ensure_alike(whole.log_sum, {other.log_sum});
  const auto kernel = bind_kernel(kernels::merge_attention, other.out, other.log_sum, whole.out, whole.log_sum);
  const auto reference = [&](RowRange rows) {
    const auto by_head = [&](const Tensor& out) { return rows(out).unflatten(1, {whole.log_sum.size(1), -1}); };
    const Tensor share = (rows(other.log_sum) - rows(whole.log_sum)).sigmoid_().unsqueeze(2);
    by_head(whole.out).copy_(by_head(whole.out).to(at::kFloat).lerp(by_head(other.out).to(at::kFloat), share));
    rows(whole.log_sum).copy_(rows(whole.log_sum).logaddexp(rows(other.log_sum)));
  };
  dispatch_rows("the merging of attentions", whole.out, kernel, {}, reference, whole.log_sum);
}

AttentionStyle without_window(const AttentionStyle& style) { return {style.scale, 0, style.soft_cap}; }

// Both are [tokens, heads, size]. On a CPU, LibTorch's own copy would use one thread.
void copy_heads(const Tensor& from, const Tensor& to) {
  if (to.is_cpu()) return copy(from.flatten(1), to.view({to.size(0), to.size(1) * to.size(2)}));
  to.copy_(from);
}

Tensor gathered_rows(const Tensor& from, const Tensor& index) {
  Tensor rows = at::empty({index.size(0), from.size(1)}, from.options());
  gather_rows(from, index, rows);
  return rows;
}

}  // namespace

Attention::Attention(const AttentionSetup& setup, const TokenTree& tree, int64_t budget, at::Device device)
    : setup_(setup), budget_(budget), device_(device), pictures_(tree.pictures.begin(), tree.pictures.end()) {
  if (device.is_meta() || tree.lengths.empty()) return;
  const bool equal_rows = std::ranges::count(tree.lengths, tree.lengths[0]) == std::ssize(tree.lengths);
  int64_t first_token = 0;
  for (std::span<const int64_t> rest = tree.lengths; !rest.empty();) {
    const std::span<const int64_t> rows = rest.first(count_batch(setup, rest, budget, equal_rows));
    const RowRange tokens{first_token, std::accumulate(rows.begin(), rows.end(), int64_t{0})};
    own_calls_.push_back({tokens, AttentionRows(setup, {rows}, device)});
    own_calls_.back().rows.cudnn = setup.cudnn && suits_cudnn(rows, equal_rows);
    first_token += tokens.count;
    rest = rest.subspan(rows.size());
  }
  for (size_t index = 0; index < tree.parents.size(); ++index) {
    const int64_t parent = tree.parents[index];
    const Node node{
        {std::ssize(positions_), tree.lengths[index]}, parent, parent < 0 ? 0 : nodes_.at(parent).end_position()};
    for (int64_t position = node.position; position < node.end_position(); ++position) positions_.push_back(position);
    nodes_.push_back(node);
  }
}

std::vector<Attention::Siblings> Attention::siblings_for(const AttentionSetup& setup, int64_t window) const {
  std::vector<Siblings> families;
  for (const Node& node : nodes_) {
    if (node.parent < 0) continue;
    const int64_t keys = window > 0 ? std::min(node.position, window) : node.position;
    if (families.empty() || families.back().parent != node.parent)
      families.push_back({{node.tokens.first, 0}, node.parent, keys});
    families.back().tokens.count += node.tokens.count;
  }
  std::vector<Siblings> pieces;
  for (const auto& [tokens, parent, keys] : families) {
    const int64_t copies = count_prefix_copies(setup, tokens.count, keys);
    const int64_t size = std::min(ceil_div(tokens.count, copies), most_batch_tokens(setup, budget_));
    for (int64_t first = tokens.first; first < tokens.end(); first += size)
      pieces.push_back({{first, std::min(size, tokens.end() - first)}, parent, keys});
  }
  return pieces;
}

Attention::AncestorCall Attention::ancestor_call(const AttentionSetup& setup, std::span<const Siblings> batch,
                                                 int64_t window) const {
  std::vector<int64_t> query_counts;
  std::vector<int64_t> key_counts;
  std::vector<int64_t> unseen;
  std::vector<int64_t> keys;
  for (const auto& [tokens, parent, count] : batch) {
    query_counts.push_back(tokens.count);
    key_counts.push_back(count);
    const int64_t first_position = nodes_[parent].end_position() - count;
    for (int64_t token = tokens.first; window > 0 && token < tokens.end(); ++token) {
      unseen.push_back(std::clamp<int64_t>(positions_[token] + 1 - window - first_position, 0, count));
    }
    keys.resize(keys.size() + count);
    const Node* node = &nodes_[parent];
    for (int64_t back = 1; back <= count; ++back) {  // up the tree, from the parent's last token
      const int64_t position = first_position + count - back;
      if (position < node->position) node = &nodes_[node->parent];
      keys[keys.size() - back] = node->tokens.first + position - node->position;
    }
  }
  const RowRange tokens{batch.front().tokens.first, std::reduce(query_counts.begin(), query_counts.end())};
  AncestorCall call{tokens, AttentionRows(setup, {query_counts, key_counts, unseen}, device_), upload(keys, device_)};

  std::vector<int64_t> distinct = keys;
  std::ranges::sort(distinct);
  distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  call.distinct = distinct.size() < keys.size() ? upload(distinct, device_) : call.keys;
  if (distinct.size() == keys.size()) return call;
  for (int64_t& key : keys) key = std::ranges::lower_bound(distinct, key) - distinct.begin();
  call.distinct_index = upload(keys, device_);
  return call;
}

std::vector<Attention::AncestorCall>& Attention::ancestor_calls(const AttentionStyle& style) {
  const bool cuts = style.window > 0 && !positions_.empty() && style.window <= std::ranges::max(positions_);
  const int64_t window = cuts ? style.window : 0;
  const auto [known, is_new] = ancestor_calls_.try_emplace(window);
  if (!is_new) return known->second;

  const AttentionSetup setup = for_ancestors(setup_, cuts);
  const std::vector<Siblings> all = siblings_for(setup, window);
  for (std::span<const Siblings> rest = all; !rest.empty();) {
    int64_t rows = 0;
    int64_t queries = 0;
    int64_t keys = 0;
    int64_t longest = 0;
    for (const Siblings& next : rest.first(std::min(std::ssize(rest), kMostAncestorRows))) {
      queries += next.tokens.count;
      keys += next.keys;
      longest = std::max({longest, next.tokens.count, next.keys});
      const bool fits = keys <= most_ancestor_keys(setup, budget_) &&
                        fits_a_batch(setup, {rows + 1, std::max(queries, keys), longest}, budget_);
      if (rows > 0 && !fits) break;
      ++rows;
    }
    known->second.push_back(ancestor_call(setup, rest.first(rows), window));
    rest = rest.subspan(rows);
  }
  return known->second;
}

Heads Attention::heads_of(const Tensor& qkv, RowRange tokens) const {
  const auto parts = tokens(qkv).split_with_sizes({setup_.query_width(), setup_.kv_width(), setup_.kv_width()}, 1);
  return {by_head(parts[0]), by_head(parts[1]), by_head(parts[2])};
}

Heads Attention::gathered_heads(const Tensor& qkv, const AncestorCall& call) const {
  const Tensor kv = gathered_rows(qkv.slice(1, setup_.query_width()), call.keys);
  return {heads_of(qkv, call.tokens).q, by_head(kv.slice(1, 0, setup_.kv_width())),
          by_head(kv.slice(1, setup_.kv_width()))};
}

std::span<Attention::AheadCall> Attention::ahead_calls(const AttentionStyle& style) {
  if (!style.two_way) return {};
  if (!ahead_calls_.empty()) return ahead_calls_;
  std::vector<int64_t> lengths;
  for (const RowRange& picture : pictures_) lengths.push_back(picture.count - 1);
  auto picture = pictures_.begin();
  for (std::span<const int64_t> rest = lengths; !rest.empty();) {
    const std::span<const int64_t> rows = rest.first(count_batch(setup_, rest, budget_, /*equal_rows=*/true));
    std::vector<int64_t> queries;
    std::vector<int64_t> keys;
    for (const auto end = picture + std::ssize(rows); picture != end; ++picture) {
      for (int64_t token = picture->end() - 1; token > picture->first; --token) {
        queries.push_back(token - 1);
        keys.push_back(token);
      }
    }
    ahead_calls_.push_back({AttentionRows(setup_, {rows}, device_), upload(queries, device_), upload(keys, device_)});
    rest = rest.subspan(rows.size());
  }
  return ahead_calls_;
}

Heads Attention::gathered_heads(const Tensor& qkv, const AheadCall& call) const {
  const auto kv = gathered_rows(qkv.slice(1, setup_.query_width()), call.keys).chunk(2, 1);
  return {by_head(gathered_rows(qkv.slice(1, 0, setup_.query_width()), call.queries)), by_head(kv[0]), by_head(kv[1])};
}

void Attention::forward(const Tensor& qkv, const AttentionStyle& style, const Tensor& out, const Tensor& log_sum) {
  for (auto& [tokens, rows] : own_calls_) {
    const Attended own = attend(rows, heads_of(qkv, tokens), style);
    copy_heads(own.out, by_head(tokens(out)));
    tokens(log_sum).copy_(own.log_sum);
  }
  for (AncestorCall& call : ancestor_calls(style)) {
    const Attended other = attend(call.rows, gathered_heads(qkv, call), without_window(style));
    merge_attention({other.out.flatten(1).to(out.scalar_type()), other.log_sum.contiguous()},
                    {call.tokens(out), call.tokens(log_sum)});
  }
  for (AheadCall& call : ahead_calls(style)) {
    const Attended other = attend(call.rows, gathered_heads(qkv, call), without_window(style));
    const Attended whole{gathered_rows(out, call.queries), gathered_rows(log_sum, call.queries)};
    merge_attention({other.out.flatten(1).to(out.scalar_type()), other.log_sum.contiguous()}, whole);
    scatter_rows(whole.out, call.queries, out);
    scatter_rows(whole.log_sum, call.queries, log_sum);
  }
}

void Attention::backward(const Tensor& d_out, const Tensor& qkv, const Tensor& out, const Tensor& log_sum,
                         const AttentionStyle& style, const Tensor& d_qkv,
                         const std::function<void(const Heads&)>& store) {
  const auto gradients = [&](const AttentionRows& rows, const Heads& in, const AttentionStyle& seen, RowRange tokens) {
    return attend_backward({rows, in, seen, {by_head(tokens(out)), tokens(log_sum)}, by_head(tokens(d_out))});
  };
  for (const auto& [tokens, rows] : own_calls_) {
    const Heads own = gradients(rows, heads_of(qkv, tokens), style, tokens);
    const bool sole_call = own_calls_.size() == 1 && ancestor_calls(style).empty() && ahead_calls(style).empty();
    if (store && d_qkv.is_cuda() && sole_call) return store(own);
    const Heads target = heads_of(d_qkv, tokens);
    copy_heads(own.q, target.q);
    copy_heads(own.k, target.k);
    copy_heads(own.v, target.v);
  }
  for (const AncestorCall& call : ancestor_calls(style)) {
    const Heads other = gradients(call.rows, gathered_heads(qkv, call), without_window(style), call.tokens);
    const Heads target = heads_of(d_qkv, {0, d_qkv.size(0)});
    call.tokens(target.q).add_(other.q);
    for (auto [sum, gradient] : {std::pair{target.k, other.k}, {target.v, other.v}}) {
      if (call.distinct_index.defined()) {  // the copies of a key are summed in float32
        gradient = at::zeros({call.distinct.size(0), setup_.kv_heads, setup_.head_size}, log_sum.options())
                       .index_add_(0, call.distinct_index, gradient.to(at::kFloat));
      }
      sum.index_add_(0, call.distinct, gradient.to(sum.scalar_type()));
    }
  }
  for (const AheadCall& call : ahead_calls(style)) {
    const Heads other =
        attend_backward({call.rows,
                         gathered_heads(qkv, call),
                         without_window(style),
                         {by_head(gathered_rows(out, call.queries)), gathered_rows(log_sum, call.queries)},
                         by_head(gathered_rows(d_out, call.queries))});
    const Heads target = heads_of(d_qkv, {0, d_qkv.size(0)});
    target.q.index_add_(0, call.queries, other.q.to(d_qkv.scalar_type()));
    target.k.index_add_(0, call.keys, other.k.to(d_qkv.scalar_type()));
    target.v.index_add_(0, call.keys, other.v.to(d_qkv.scalar_type()));
  }
  if (store) store(heads_of(d_qkv, {0, d_qkv.size(0)}));
}

int64_t Attention::workspace_bytes(const AttentionSetup& setup, const Workload& workload) {
  const int64_t row = workload.longest_row;
  const auto call = [&](const AttentionSetup& method, bool causal, int64_t keys) {
    const int64_t tokens = std::max(most_batch_tokens(method, workload.budget), row);
    if (method.method == AttentionMethod::Plain) {
      return call_bytes(method, {1, tokens, row}) + plain_attention::scores_bytes(method, causal, tokens, keys);
    }
    return std::max(call_bytes(method, {1, row, row}), most_batch_bytes(method, workload.budget));
  };
  int64_t most = call(setup, true, row);
  if (workload.two_way) {  // the gathered q, k, v, out and d_out; the rounded gradients; and the copy, as below
    const int64_t tokens = std::max(most_batch_tokens(setup, workload.budget), row);
    const int64_t width = (4 * setup.query_width()) + (4 * setup.kv_width());
    most += (tokens * ((width * setup.element_size) + (8 * setup.heads))) +
            (setup.deterministic ? workload.budget * setup.query_width() * setup.element_size : 0);
  }
  if (workload.longest_prefix == 0) return most;
  for (const bool windowed : {false, workload.windowed}) {
    const AttentionSetup method = for_ancestors(setup, windowed);
    const int64_t keys = std::clamp(most_ancestor_keys(method, workload.budget), workload.longest_prefix,
                                    kMostAncestorRows * workload.longest_prefix);
    // The gathered k and v; for each of their gradients, a float32 copy, its sums, and those rounded. To be
    // deterministic, LibTorch adds into a contiguous copy of the whole target.
    const int64_t copies = (keys * 2 * setup.kv_width() * (8 + (2 * setup.element_size))) +
                           (setup.deterministic ? workload.budget * setup.kv_width() * setup.element_size : 0);
    most = std::max(most, call(method, false, keys) + copies);
  }
  return most;
}

void add_sinks(const Tensor& sinks, const Tensor& out, const Tensor& log_sum) {
  const auto reference = [&](RowRange rows) {
    rows(out).unflatten(1, {sinks.size(0), -1}).mul_((rows(log_sum) - sinks).sigmoid_().unsqueeze(2));
    rows(log_sum).copy_(rows(log_sum).logaddexp(sinks));
  };
  dispatch_rows("attention's sinks", out, bind_kernel(kernels::add_sinks, sinks, out, log_sum), {}, reference, log_sum);
}

void attend_to_cache(const Tensor& q, const CachedKeys& keys, int64_t head_size, const AttentionStyle& style,
                     const Tensor& out) {
  ensure_alike(q, {out});
  const auto attention = [&]() -> kernels::CachedAttention {
    const auto scale = static_cast<float>(style.scale);
    const auto cap = static_cast<float>(style.soft_cap);
    return {
        raw(keys.cache), raw(keys.table), raw(keys.entries), raw(keys.positions), head_size, style.window, scale, cap,
        raw(keys.sinks)};
  };
  const auto kernel = [&](kernels::Stream stream) {
    if (head_size > kernels::kLargestCachedHead) {
      throw InputError("a GPU generates with heads of up to {} channels, and the model's have {}. Pass --device cpu.",
                       kernels::kLargestCachedHead, head_size);
    }
    // A few MiB at most, which the memory plan's allowance for the libraries' temporaries covers.
    const Tensor partials =
        at::empty({kernels::count_cached_attention_partials(matrix(q), attention())}, q.options().dtype(at::kFloat));
    kernels::attend_to_cache(matrix(q), attention(), pointer<float>(partials), matrix(out), stream);
  };
  const auto cpu = bind_kernel(simd::cpu().attend_to_cache, q, attention, out);
  dispatch("attention to the KV cache", {out}, kernel, cpu, [&] {
    const Tensor positions = keys.positions.cpu();
    const Tensor entries = keys.entries.cpu();
    for (int64_t token = 0; token < q.size(0); ++token) {
      const int64_t seen = pointer<int64_t>(positions)[token] + 1;
      const int64_t count = style.window > 0 ? std::min(style.window, seen) : seen;
      const RowRange own{pointer<int64_t>(entries)[token] + 1 - count, count};
      const Tensor rows = keys.cache.index_select(0, own(keys.table)).to(at::kFloat);
      const Tensor kv = rows.view({count, 2, -1, head_size}).permute({1, 2, 0, 3});
      const Tensor queries = q[token].to(at::kFloat).view({kv.size(1), -1, head_size});  // by key head
      const Tensor scores = queries.bmm(kv[0].transpose(1, 2)).mul_(style.scale);
      if (style.soft_cap > 0) scores.div_(style.soft_cap).tanh_().mul_(style.soft_cap);
      const Tensor attended = scores.softmax(2).bmm(kv[1]).flatten(0, 1);
      if (keys.sinks.defined()) attended.mul_((scores.logsumexp(2).flatten() - keys.sinks).sigmoid_().unsqueeze(1));
      out[token].copy_(attended.flatten());
    }
  });
}

}  // namespace finetune::ops
