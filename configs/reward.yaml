# A reward model, which scores a booking's JSON. configs/ppo.yaml uses those scores as its reward.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: quickstart.jsonl

input_features: [{name: request}]
output_features: [{name: booking}]  # the chosen answer
prompt:
  template: |
    Write the request as JSON, with guests, day and time.
    Request: {request}
    JSON:

preprocessing:
  split: {probabilities: [0.8, 0.08, 0.12]}

quantization: {bits: 4}
adapter: {type: lora, r: 8, target_modules: all-linear}

trainer:
  type: reward
  rejected_column: mistaken
  epochs: 2
  effective_batch_size: 8
  learning_rate: 0.001
  learning_rate_scheduler: {warmup_fraction: 0.05, decay: cosine_once}
