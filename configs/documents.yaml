# Continued pretraining on whole documents: here, this project's manual.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: ../docs

prompt:
  text: {column: text}

preprocessing:
  global_max_sequence_length: 512  # a longer document becomes several rows
  split: {probabilities: [0.85, 0.15, 0]}

quantization: {bits: 4}
adapter: {type: lora, r: 8, target_modules: all-linear}

trainer:
  epochs: 1
  effective_batch_size: 4
  learning_rate: 0.0005
  learning_rate_scheduler: {warmup_fraction: 0.05, decay: cosine_once}
