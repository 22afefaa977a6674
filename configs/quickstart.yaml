# QLoRA that teaches a small model to turn restaurant bookings into JSON. A laptop's CPU is enough.
#   scripts/finetune --config configs/quickstart.yaml
model_type: llm
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: quickstart.jsonl  # made by scripts/make_quickstart_data.py

input_features:
  - name: request
    type: text
output_features:
  - name: booking
    type: text

prompt:
  template: |
    Write the request as JSON, with guests, day and time.
    Request: {request}
    JSON:

preprocessing:
  split:
    probabilities: [0.84, 0.04, 0.12]

quantization:
  bits: 4

adapter:
  type: lora
  r: 8
  dropout: 0
  target_modules: all-linear

trainer:
  type: finetune
  epochs: 1
  checkpoints_per_epoch: 3
  effective_batch_size: 7
  learning_rate: 0.002
  learning_rate_scheduler:
    warmup_fraction: 0.05
    decay: linear
  sample_answers: 3

generation:
  do_sample: false
  max_new_tokens: 32
