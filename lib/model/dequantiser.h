#pragma once

#include <optional>

#include "adapter/layout.h"
#include "ops/rowwise.h"
#include "ops/streams.h"
#include "weights/base_weights.h"

namespace finetune {

// A projection's weights, ready to multiply. In 16 or 32 bits they share one matrix, [W, b; a, unused], so that one
// matmul computes both the base and the adapter.
struct MatmulWeights {
  Tensor weight;      // [out, in]
  Tensor transposed;  // FP8 only: [in, out]
  double scale = 1;   // FP8 only: the factor of `weight` and `transposed`
  Tensor a;           // [ranks, in], padded with zeros. Undefined without adapters
  Tensor b;           // [out, ranks]: block-diagonal, and scaled
  Tensor norms;       // DoRA only, like `gains`: float32 [out]
  Tensor gains;
  const FrozenMatrices* frozen = nullptr;  // if nothing was dequantised: the matmul reads these
  const FrozenMatrices* codes = nullptr;   // if `weight` is left unfilled: matmul_with_codes reads these
  const LoraGroup* lora =
      nullptr;              // if the matmul also reads the float32 adapter: `a` is not padded, and `b` undefined
  bool one_kernel = false;  // four_bit_projection reads both
  const ops::ExpertWeights* experts = nullptr;  // in the role of Experts: a grouped matmul reads these, and `lora`
};

// Dequantises frozen weights into scratch matrices, on a side stream, one phase ahead of their use: while one phase of
// a layer multiplies, the other phase's matrices are free to be filled.
// Where memory is idle, a layer has matrices of its own. Those are filled once, and then only the adapter is copied in.
// Experts are never dequantised here, and routers and gates never to FP8.
class Dequantiser {
 public:
  enum class Phase { Mixing, PerToken };  // of a layer: see Layer
  enum class Form { Wide, Fp8, Frozen };  // the compute type; FP8; or not dequantised, for too few tokens to repay that

  // `lora` has each of this rank's layers. `spare` is the most LoRA ranks in one projection, padded.
  Dequantiser(const ModelSetup& setup, BaseWeights& base, const std::vector<LayerLora>& lora, int64_t spare, bool dora,
              ops::Arena& arena);

  // The most that keeping one layer dequantised takes.
  int64_t bytes_to_keep_a_layer() const;
  // Takes the memory of the setup's dequantised layers.
  void keep_layers(ops::Arena& arena);
  // Has the kept layers dequantised again at their next use.
  void forget_kept_layers();
  // Called once the base is loaded; with shards, by all ranks.
  void measure_fp8_scales();

  // Called between micro-batches.
  void set_form(Form form) { form_ = form; }
  Form form() const { return form_; }

  // Readies this phase's weights for the current stream, and starts on the next phase in that direction.
  void advance(int64_t layer, Phase phase, ops::Direction direction);
  // After a run that ends before this rank's last layer: waits for the phase that was started ahead.
  void stop();
  const MatmulWeights& operator[](const Projection& projection) const {
    return current_[projection.before_mixing][projection.site];
  }

 private:
  struct Turn {
    int64_t layer;
    Phase phase;
    ops::Direction direction;

    bool operator==(const Turn&) const = default;
  };

  struct Scratch {
    MatmulWeights wide;  // with all the spare rows and columns
    MatmulWeights fp8;   // whose weights lie in the same bytes
  };

  // In the form that training uses. Evaluation under FP8 goes through the scratch matrices.
  struct Kept {
    MatmulWeights weights;
    bool filled = false;
  };

  bool takes_fp8(const Projection& projection) const { return setup_.fp8 && projection.role == ModuleRole::Linear; }
  MatmulWeights take_wide(const Projection& projection, ops::Arena& arena) const;
  Scratch take_scratch(const Projection& projection, bool dora, ops::Arena& arena) const;
  std::vector<Kept> take_kept(size_t kind, ops::Arena& arena) const;
  void start(const Turn& turn);
  void prepare(const Turn& turn);
  void prepare(const Turn& turn, const Projection& projection, const FrozenLayer& layer);
  void measure_gains(int64_t layer, const Projection& projection);

  const ModelSetup& setup_;
  BaseWeights& base_;
  const std::vector<LayerLora>& lora_;
  int64_t spare_;
  bool has_experts_;
  ops::SideStream stream_;
  std::vector<std::vector<Scratch>> scratch_;          // by kind of layer, and site. The kinds share their bytes
  std::vector<std::vector<Kept>> kept_;                // of this rank's first layers, by site
  std::vector<std::vector<double>> fp8_scales_;        // by layer and site
  std::array<std::vector<MatmulWeights>, 2> current_;  // by Projection::before_mixing, and site
  std::optional<Turn> started_;
  Tensor merged_;  // DoRA only: scratch for the largest projection's W + b a
  Form form_ = Form::Wide;
};

}  // namespace finetune
