# QLoRA on Llama-2-7B, for rows with the columns instruction, input and output:
#   scripts/finetune --config configs/qlora.yaml --dataset rows.jsonl
# The model is gated: accept its licence on Hugging Face and set HF_TOKEN.
model_type: llm
base_model: meta-llama/Llama-2-7b-hf

input_features:
  - name: instruction
    type: text
output_features:
  - name: output
    type: text

prompt:
  template: |
    Carry out the instruction below, using the input if there is one.

    ### Instruction:
    {instruction}

    ### Input:
    {input}

    ### Response:

preprocessing:
  global_max_sequence_length: 2048
  split:
    probabilities: [0.95, 0.05, 0.0]

quantization:
  bits: 4

adapter:
  type: lora
  r: 16
  alpha: 32
  dropout: 0.05
  target_modules: all-linear

trainer:
  type: finetune
  epochs: 3
  effective_batch_size: 32  # rows in an optimizer step, on any number of GPUs
  learning_rate: 0.0002
  optimizer:
    type: adamw
  learning_rate_scheduler:
    warmup_fraction: 0.03
    decay: linear
