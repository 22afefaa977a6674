"""A model whose tokens are bytes, so that expected ids can be read off the text, and a way to load data for it."""

import json
import os
import subprocess
from dataclasses import dataclass

import pytest
import yaml
from byte_model import spell, write_byte_tokenizer


@dataclass
class Loaded:
    parts: list
    log: str

    def pairs(self, part=0):
        """Each row as the text that is only read and the text that is learned."""
        return [
            (
                spell(i for i, label in zip(row["input_ids"], row["labels"], strict=True) if label == -100),
                spell(label for label in row["labels"] if label != -100),
            )
            for row in self.parts[part]
        ]

    def numbers(self):
        """For data whose targets are the rows' numbers."""
        return [[int(target.removesuffix("</s>")) for _, target in self.pairs(part)] for part in range(3)]


class Workspace:
    def __init__(self, folder, driver):
        self.folder, self.driver = folder, driver
        self.model = folder / "model"
        self.env = {"FINETUNE_CACHE": str(folder / "cache")}
        write_byte_tokenizer(self.model)
        self.describe_model()

    def describe_model(self, multimodal=False, **keys):
        """Writes the model's config.json. Only the vocabulary and the context length matter to the data."""
        config = {"model_type": "llama", "vocab_size": 258, "max_position_embeddings": 4096, "num_hidden_layers": 1}
        config |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8} | keys
        if multimodal:
            config = {"model_type": "mistral3", "text_config": config | {"model_type": "mistral"}}
        self.write("model/config.json", json.dumps(config))

    def write(self, name, content):
        """Text, bytes, or a list of rows as JSON Lines."""
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def config(self, dataset, prompt_side=None, target_side=None, **keys):
        config = {
            "model_type": "llm",
            "base_model": str(self.model),
            "input_features": [{"name": "q", "type": "text", "preprocessing": prompt_side or {}}],
            "output_features": [{"name": "a", "type": "text", "preprocessing": target_side or {}}],
            "adapter": {"type": "lora"},
            "trainer": {"type": "finetune"},
            "dataset": self.write("data.jsonl", dataset) if isinstance(dataset, list) else dataset,
        }
        return self.write("config.yaml", yaml.safe_dump({k: v for k, v in (config | keys).items() if v is not None}))

    def run(self, *args, code=0, stdin=""):
        command = [self.driver, *map(str, args)]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | self.env, input=stdin)
        assert result.returncode == code, result.stderr
        return Loaded([json.loads(line) for line in result.stdout.splitlines()], result.stderr)

    def rows(self, dataset, code=0, **keys):
        return self.run("rows", self.config(dataset, **keys), code=code)

    def splits(self, dataset, code=0, **keys):
        return self.run("splits", self.config(dataset, **keys), code=code)


@pytest.fixture
def data(tmp_path, programs):
    return Workspace(tmp_path, programs / "data_driver")
