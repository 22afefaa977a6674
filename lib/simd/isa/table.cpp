#include "simd/isa/attention.h"
#include "simd/isa/convolution.h"
#include "simd/isa/delta_rule.h"
#include "simd/isa/grouped_gradient.h"
#include "simd/isa/grouped_matmul.h"
#include "simd/isa/routing.h"

namespace finetune::simd {

extern constinit const Kernels ISA_TABLE = {.matmul = ISA::matmul,
                                            .attend = ISA::attend,
                                            .attend_backward = ISA::attend_backward,
                                            .attend_to_cache = ISA::attend_to_cache,
                                            .dequantise_four_bit = ISA::dequantise_four_bit,
                                            .dequantise_eight_bit = ISA::dequantise_eight_bit,
                                            .four_bit_projection = ISA::four_bit_projection,
                                            .dequantise_packed = ISA::dequantise_packed,
                                            .packed_matmul = ISA::packed_matmul,
                                            .place_lora = ISA::place_lora,
                                            .add_lora = ISA::add_lora,
                                            .add_rms_norm = ISA::add_rms_norm,
                                            .rms_norm_backward = ISA::rms_norm_backward,
                                            .rope = ISA::rope,
                                            .glu = ISA::glu,
                                            .glu_backward = ISA::glu_backward,
                                            .cross_entropy = ISA::cross_entropy,
                                            .optimize = ISA::optimize,
                                            .copy_rows = ISA::copy_rows,
                                            .route = ISA::route,
                                            .sort_slots = ISA::sort_slots,
                                            .sum_slots = ISA::sum_slots,
                                            .weighted_glu = ISA::weighted_glu,
                                            .weighted_glu_backward = ISA::weighted_glu_backward,
                                            .grouped_matmul = ISA::grouped_matmul,
                                            .add_grouped_gradient = ISA::add_grouped_gradient,
                                            .gate = ISA::gate,
                                            .gate_backward = ISA::gate_backward,
                                            .convolve = ISA::convolve,
                                            .convolve_backward = ISA::convolve_backward,
                                            .delta_rule = ISA::delta_rule,
                                            .delta_rule_backward = ISA::delta_rule_backward,
                                            .advance_delta_rule = ISA::advance_delta_rule};

}  // namespace finetune::simd
