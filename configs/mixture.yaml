# A mixture of two datasets: bookings as conversations, and some documents. Each gets its own held-out loss.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct

datasets:
  - name: bookings
    path: quickstart.jsonl
    prompt:
      chat:
        system: Write each request as JSON.
        user: "{request}"
        assistant: "{booking}"
  - name: manual
    path: ../docs
    weight: 0.1  # each epoch draws a new tenth of this dataset's rows
    prompt:
      text: {column: text}

preprocessing:
  global_max_sequence_length: 256
  split: {probabilities: [0.85, 0.15, 0]}

quantization: {bits: 4}
adapter: {type: lora, r: 8, target_modules: all-linear}

trainer:
  epochs: 1
  effective_batch_size: 8
  learning_rate: 0.001
  learning_rate_scheduler: {warmup_fraction: 0.05, decay: cosine_once}
