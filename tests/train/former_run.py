"""The inputs of former_defaults/, a run that release a5c61e3 made with defaults that have changed since."""

import tiny
from byte_model import write_byte_model

# Of 30 rows, the last six repeat the first, and one has no input.
NUMBERS = [*range(24), *range(6)]


def write_inputs(folder):
    """Gives the config. The file is in Windows-1252, and has columns `split` and `system` that nothing read."""
    lines = [f"{'' if n == 7 else f'é{n}'},{n},{'test' if n % 2 else 'train'},Be brief\n" for n in NUMBERS]
    (folder / "rows.csv").write_text("prompt,answer,split,system\n" + "".join(lines), encoding="cp1252")
    config = tiny.base_config(write_byte_model(folder / "bytes"), folder / "rows.csv")
    changes = {"dataset": config["training_set"], "training_set": None, "trainer.epochs": 1}
    return tiny.changed(config, changes | {"adapter.r": 1, "adapter.target_modules": ["v_proj"]})
