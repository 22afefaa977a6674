#include <deque>

#include "ops/check_cases.h"
#include "ops/grouped_matmul.h"

namespace finetune::ops {
namespace {

// More experts than a warp has lanes, and logits that tie.
void routing_case(Inputs& in) {
  const int64_t tokens = (30 * in.rows) - 29;
  const int64_t experts = std::min<int64_t>(in.columns, 70);
  const auto integers = [&](at::IntArrayRef shape) { return in.checked(in.floats(shape).to(at::kInt)); };
  const Routing routing{in.matrix(tokens, experts).mul_(4).round_().div_(2), integers({tokens, 3}),
                        in.checked(in.floats({tokens, 3})), in.checked(in.floats({tokens})), in.rows % 2 == 0};
  route(routing);
  sort_slots(routing.choices, {integers({3 * tokens}), integers({experts + 1})});
  const auto if_several = [&](const Tensor& tensor) { return tokens > 1 ? tensor : Tensor(); };
  const Tensor repeats = if_several(in.integers(tokens, 3) + 1);
  count_choices(routing, repeats, in.checked(in.floats({experts})), if_several(in.checked(in.floats({experts}))));
  route_backward(routing, in.floats({tokens, 3}), if_several(in.floats({experts})), repeats,
                 in.output(tokens, experts));
}

void slots_case(Inputs& in) {
  const Tensor out = in.output();
  sum_slots(in.matrix(3 * in.rows, in.columns), 0.5, out, out);
  sum_slots(in.matrix(), 2, {}, in.output());
  const Tensor weights = in.floats({in.rows});
  for (const kernels::ExpertGlu glu : {kernels::ExpertGlu{}, {Activation::GeluTanh}, {.clamped = true}}) {
    const Tensor gate_up = in.matrix(in.rows, 2 * in.columns).mul_(5);
    const Tensor d_weights = in.floats({in.rows});
    weighted_glu(glu, gate_up, weights, in.output());
    weighted_glu_backward(glu, gate_up, weights, in.output(), in.output(in.rows, 2 * in.columns), d_weights);
    in.checked(d_weights.to(in.dtype));  // a long sum, so judged like a matmul's result
  }
}

enum class Held { Dense, FourBit, EightBit, Packed };

// Three experts' weights, in two parts each, evenly spaced as in a layer.
class MadeUpExperts {
 public:
  MadeUpExperts(Inputs& in, Held held, int64_t out, int64_t width) : weights{{}, 3, out, width} {
    Arena arena(in.device, 4 << 20);  // the parts' views keep the memory alive
    for (int64_t part = 0; part < 6; ++part) {
      const Tensor values = in.matrix(out / 2, width).contiguous();
      if (held == Held::FourBit) {
        quantize(values,
                 four_bit_.emplace_back(FourBit::take(arena, values.numel(), nf4_codebook(), in.rows % 2 == 0)));
        weights.parts.emplace_back(&four_bit_.back());
      } else if (held == Held::Packed) {
        const kernels::PackedFormat second{
            kernels::Packing::Integers, false, 4, kernels::ScaleType::Float16, 1, 32, true};
        make_up(packed_.emplace_back(Packed::take(
                    arena, part % 2 == 0 ? kernels::PackedFormat{kernels::Packing::Mxfp4} : second, out / 2, width)),
                in.generator);
        weights.parts.emplace_back(&packed_.back());
      } else if (held == Held::EightBit) {
        quantize(values, eight_bit_.emplace_back(EightBit::take(arena, out / 2, width)));
        weights.parts.emplace_back(&eight_bit_.back());
      } else {
        weights.parts.emplace_back(&dense_.emplace_back(arena.take(values.sizes(), in.dtype).copy_(values)));
      }
    }
  }

  ExpertWeights weights;

 private:
  std::deque<Tensor> dense_;
  std::deque<FourBit> four_bit_;
  std::deque<EightBit> eight_bit_;
  std::deque<Packed> packed_;
};

// The middle expert gets no slot. With 10 rows, the others get more than a tile of slots.
ExpertSlots made_up_slots(const Inputs& in, int64_t count) {
  const Tensor choices = in.integers(count, 2).mul_(2).to(at::kInt);
  ExpertSlots sorted{choices.clone(), choices.new_empty({4})};
  sort_slots(choices, sorted);
  return sorted;
}

int64_t made_up_tokens(const Inputs& in) { return in.rows >= 7 && in.rows <= 10 ? 14 * in.rows : in.rows; }

template <Held Format>
void grouped_matmul_case(Inputs& in) {
  const int64_t tokens = made_up_tokens(in);
  const int64_t slots = 2 * tokens;
  const int64_t width = round_up(in.columns > 1000 ? 320 : in.columns, Format == Held::Packed ? 32 : 1);
  const int64_t even_out =
      width % 64 == 0 ? 256 : 208;  // whole blocks of codes, as the CPU's panels and an H100's tiles need, or not
  const int64_t out = in.rows == 9 ? 38 : even_out;
  const int64_t even_rank = in.columns == 320 ? 20 : 16;
  const int64_t rank = in.rows % 2 == 0 ? even_rank : 3;
  const MadeUpExperts experts(in, Format, out, width);
  const ExpertSlots sorted = made_up_slots(in, slots);
  grouped_matmul(sorted,
                 {Direction::Forward, in.matrix(tokens, width), &experts.weights, in.matrix(slots, rank),
                  in.floats({3, out, rank}), 0.5, in.floats({3, out}), in.rows > 1 ? in.floats({slots}) : Tensor()},
                 in.output(slots, out));
  const Tensor factor = in.rows > 1 ? in.floats({3, rank, width}) : Tensor();
  grouped_matmul(sorted,
                 {Direction::Backward, in.matrix(slots, out), &experts.weights,
                  factor.defined() ? in.matrix(slots, rank) : Tensor(), factor},
                 in.output(slots, width));
}

void grouped_lora_case(Inputs& in) {
  const int64_t tokens = made_up_tokens(in);
  const int64_t slots = 2 * tokens;
  const int64_t rank = in.rows % 2 == 0 ? 24 : 3;
  const ExpertSlots sorted = made_up_slots(in, slots);
  const Tensor x = in.matrix(tokens, in.columns);
  const Tensor u = in.matrix(slots, rank);
  grouped_matmul(sorted, {.direction = Direction::Forward, .u = x, .factor = in.floats({3, rank, in.columns})},
                 in.output(slots, rank));
  grouped_matmul(sorted,
                 {.direction = Direction::Backward, .u = x, .factor = in.floats({3, in.columns, rank}), .scale = 2},
                 in.output(slots, rank));
  add_grouped_gradient(sorted, u, x, 1, in.checked(in.floats({3, rank, in.columns})));
  add_grouped_gradient(sorted, in.matrix(slots, in.columns), u, 0.5, in.checked(in.floats({3, in.columns, rank})));
}

}  // namespace

std::vector<KernelCase> expert_cases() {
  const Shapes whole_steps = {{9, 320}, {10, 320}};  // which an H100 has its own kernel for
  return {{"routing", routing_case},
          {"experts' glu and sum", slots_case},
          {.name = "grouped matmul", .run = grouped_matmul_case<Held::Dense>, .more_shapes = whole_steps},
          {.name = "4-bit grouped matmul", .run = grouped_matmul_case<Held::FourBit>, .more_shapes = whole_steps},
          {.name = "8-bit grouped matmul", .run = grouped_matmul_case<Held::EightBit>, .more_shapes = whole_steps},
          {.name = "packed grouped matmul", .run = grouped_matmul_case<Held::Packed>, .more_shapes = whole_steps},
          {"experts' lora", grouped_lora_case}};
}

}  // namespace finetune::ops
