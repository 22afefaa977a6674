#include "simd/isa/attention.h"
#include "simd/isa/quantised.h"
#include "simd/isa/rowwise.h"

namespace finetune::simd {

extern constinit const Kernels ISA_TABLE = {.matmul = ISA::matmul,
                                            .attend = ISA::attend,
                                            .attend_backward = ISA::attend_backward,
                                            .attend_to_cache = ISA::attend_to_cache,
                                            .dequantise_four_bit = ISA::dequantise_four_bit,
                                            .dequantise_eight_bit = ISA::dequantise_eight_bit,
                                            .four_bit_matmul = ISA::four_bit_matmul,
                                            .place_lora = ISA::place_lora,
                                            .add_lora = ISA::add_lora,
                                            .add_rms_norm = ISA::add_rms_norm,
                                            .rms_norm_backward = ISA::rms_norm_backward,
                                            .rope = ISA::rope,
                                            .glu = ISA::glu,
                                            .glu_backward = ISA::glu_backward,
                                            .cross_entropy = ISA::cross_entropy,
                                            .optimize = ISA::optimize,
                                            .copy_rows = ISA::copy_rows};

}  // namespace finetune::simd
