#pragma once

#include "kernels/types.h"

// Weights in bitsandbytes' 8-bit layout: weight = codes * scales[row] / 127.
namespace finetune::kernels {

constexpr float kLargestInt8 = 127;

// As in bitsandbytes, the weight is first rounded to float16.
void quantize_eight_bit(const Matrix& weight, int8_t* codes, float* scales, Stream stream);

void dequantise_eight_bit(const int8_t* codes, const float* scales, const Matrix& out, Stream stream);

}  // namespace finetune::kernels
