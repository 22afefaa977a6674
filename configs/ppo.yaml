# PPO on a reward model's scores, with an 8-bit base whose layers are split over two devices.
#   scripts/finetune --config configs/reward.yaml --run_directory results/reward
#   scripts/finetune --config configs/ppo.yaml --nproc 2
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: quickstart.jsonl

input_features: [{name: request}]
prompt:
  # PPO learns only from answers that it samples, so the prompt has an example that gets the base model started.
  template: |
    Write the request as JSON, with guests, day and time.
    Request: Twelve of us on Monday at 3 pm.
    JSON:
    {{"guests": 12, "day": "mon", "time": "15:00"}}
    Request: {request}
    JSON:

preprocessing:
  split: {probabilities: [0.8, 0.08, 0.12]}

quantization: {bits: 8}
adapter: {type: lora, r: 8, target_modules: all-linear}

backend:
  type: pipeline
  device_map: {0: 0-17, 1: 18-29}  # the last device also holds the value head
  max_memory: {0: 10GiB, 1: 10GiB}

trainer:
  type: ppo
  rewards:
    - {type: model, path: ../results/reward, weight: 0.03}  # small, as this model overrates non-bookings
    - {type: json, keys: [guests, day, time]}
  epochs: 1
  effective_batch_size: 16
  learning_rate: 0.0001

generation:
  max_new_tokens: 32
