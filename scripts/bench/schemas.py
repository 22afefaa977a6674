"""Sampling under a JSON Schema, from a model with random weights, which never writes JSON by itself."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from program import run
from random_model import write_random_model

ANSWERS, ROWS, TOKENS = 1000, 64, 64
PROPERTIES = {
    "name": {"type": "string", "maxLength": 24},
    "guests": {"type": "integer", "minimum": 1, "maximum": 12},
    "day": {"enum": ["mon", "tue", "wed"]},
    "time": {"type": "string", "pattern": "^[0-2][0-9]:[0-5][0-9]$"},
    "terrace": {"type": ["boolean", "null"]},
}
BOOKING = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}


class Schemas:
    def __init__(self, program: Path, published: Path, folder: Path) -> None:
        """The model has the shape and the tokenizer of the `published` one."""
        self.program, self.folder, self.model = program, folder, folder / "model"
        write_random_model(json.loads((published / "config.json").read_text()), self.model)
        for file in published.glob("tokenizer*.json"):
            shutil.copy(file, self.model)

    def predict(self, rows: int, tokens: int, schema: dict[str, Any] | None) -> tuple[str, str]:
        flags = [f"--set=generation={{temperature: 1, top_k: 0, max_new_tokens: {tokens}}}", "--json"]
        if schema:
            (self.folder / "schema.json").write_text(json.dumps(schema))
            flags.append(f"--schema={self.folder / 'schema.json'}")
        return run(self.program, "predict", "--model_path", self.model, *flags, *["--prompt=Book a table"] * rows)

    def time(self, constrained: bool) -> dict[str, Any]:
        """The list is too long to end, so that the batch stays full, as it does without a schema."""
        schema = {"type": "array", "items": BOOKING, "minItems": TOKENS} if constrained else None
        _, log = self.predict(ROWS, TOKENS, schema)
        return {"tokens_per_s": float(re.findall(r"tokens at (\S+) tokens/s", log)[0])}

    def count_valid(self) -> dict[str, Any]:
        import jsonschema  # only needed here

        records = map(json.loads, self.predict(ANSWERS, 400, BOOKING)[0].split("\n")[:-1])
        finished = [record["response"] for record in records if "cut_short" not in record]
        validator = jsonschema.Draft202012Validator(BOOKING)
        return {"finished": len(finished), "valid": sum(validator.is_valid(json.loads(text)) for text in finished)}
