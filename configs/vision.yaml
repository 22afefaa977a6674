# LoRA that teaches a small vision model where things are in a picture. A laptop's CPU is enough.
#   python3 scripts/make_vision_data.py
#   scripts/finetune --config configs/vision.yaml
model_type: llm
base_model: HuggingFaceTB/SmolVLM-256M-Instruct
training_set: shapes/training.jsonl  # each set has its own pictures
validation_set: shapes/validation.jsonl
test_set: shapes/test.jsonl

input_features:
  - name: picture
    type: image
  - name: question
    type: text
output_features:
  - name: answer
    type: text

prompt:
  chat:
    user: "{question} Answer in one word."

preprocessing:
  image_processor_kwargs:
    do_image_splitting: false  # a picture is one view of 64 tokens, and not 17 views

adapter:
  type: lora
  r: 8
  dropout: 0
  target_modules: all-linear  # of the decoder

trainer:
  type: finetune
  epochs: 3
  effective_batch_size: 9
  group_by_prefix: true  # the questions about a picture fall in one step, and share its tokens
  learning_rate: 0.001
  learning_rate_scheduler:
    warmup_fraction: 0.05
    decay: linear
  sample_answers: 3

generation:
  do_sample: false
  max_new_tokens: 8
