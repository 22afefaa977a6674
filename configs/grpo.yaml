# GRPO, which teaches the model to give a booking's number of guests by rewarding its own correct answers.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: quickstart.jsonl

output_features: [{name: guests}]  # the reward compares each answer with this column
prompt:
  chat:
    user: "{request}\nHow many guests? Answer in digits."

preprocessing:
  split: {probabilities: [0.8, 0.08, 0.12]}

quantization: {bits: 4}
adapter: {type: lora, r: 8, target_modules: all-linear}

trainer:
  type: grpo
  rewards:
    - type: number
  grpo_num_generations: 8
  epochs: 1
  checkpoints_per_epoch: 4
  effective_batch_size: 8  # prompts in an optimizer step
  learning_rate: 0.0005
  learning_rate_scheduler: {warmup_fraction: 0.05, decay: cosine_once}

generation:
  max_new_tokens: 16
