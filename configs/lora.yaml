# LoRA on an unquantised TinyLlama, for rows with the columns instruction and output:
#   scripts/finetune --config configs/lora.yaml --dataset rows.jsonl
model_type: llm
base_model: TinyLlama/TinyLlama-1.1B-Chat-v1.0

input_features:
  - name: instruction
    type: text
output_features:
  - name: output
    type: text

prompt:
  template: |
    ### Instruction:
    {instruction}

    ### Response:

preprocessing:
  split:
    probabilities: [0.95, 0.05, 0.0]

adapter:
  type: lora
  r: 16
  target_modules: all-linear

trainer:
  type: finetune
  epochs: 3
  effective_batch_size: 32  # rows in an optimizer step, on any number of GPUs
  learning_rate: 0.0002
  learning_rate_scheduler:
    warmup_fraction: 0.03
    decay: linear
