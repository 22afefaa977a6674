import pytest
import tiny
from reference import ROWS
from safetensors.torch import load_file


@pytest.fixture
def probe(finetune, tiny_config, tmp_path):
    def run(changes, rows=ROWS, program="probe"):
        changes = {
            "training_set": tiny.write_rows(tmp_path / "rows.jsonl", rows),
            "validation_set": None,
            "trainer.pass_tokens": 512,
        } | changes
        config = tiny.write_config(tmp_path / "config.yaml", tiny.changed(tiny_config, changes))
        finetune(config, tmp_path / "probe.safetensors", program=program)
        return {name: value.clone() for name, value in load_file(tmp_path / "probe.safetensors").items()}

    return run
