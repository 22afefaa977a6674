"""The manual's recipes work as they are written, and its links resolve."""

import csv
import json
import re
import shlex
import subprocess
from pathlib import Path

import byte_model
import pytest
import yaml

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RECIPES = {
    section.partition("\n")[0]: dict(CODE_BLOCK.findall(section))
    for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
}
LARGE_RECIPE = "70B on small cards"
LLAMA3_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA3_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA3_70B |= {"max_position_embeddings": 8192}


def write_config(recipe, folder):
    """Saves the config under the name in its first line's comment."""
    (folder / recipe["yaml"].partition("\n")[0].removeprefix("# ")).write_text(recipe["yaml"])
    return yaml.safe_load(recipe["yaml"])


def numbered(value, number):
    """Appends a number to the value's first text, so that copies of a row differ."""
    if isinstance(value, str):
        return f"{value} {number}"
    if isinstance(value, list):
        return [numbered(value[0], number), *value[1:]]
    key = "content" if "content" in value else next(iter(value))
    return value | {key: numbered(value[key], number)}


def write_data(recipe, path):
    """Saves ten copies of each sample row, which is enough to fill every split."""
    if "csv" in recipe:
        samples = list(csv.DictReader(recipe["csv"].splitlines()))
    else:
        samples = [json.loads(line) for line in recipe["jsonl"].splitlines()]
    rows = [numbered(row, number) for number in range(10) for row in samples]
    with path.open("w", newline="") as file:
        if "csv" in recipe:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def test_the_small_recipes_run(programs, environment, tmp_path):
    """A folder with the model's name takes precedence over the hub, so a tiny model can stand in."""
    model = byte_model.write_byte_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct") / "config.json"
    model.write_text(json.dumps(json.loads(model.read_text()) | {"max_position_embeddings": 512}))
    variables = environment | {"PATH": f"{programs}:/usr/bin:/bin", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    for title, recipe in RECIPES.items():  # in order: DPO continues the chat model
        if title == LARGE_RECIPE:
            continue
        write_data(recipe, tmp_path / write_config(recipe, tmp_path)["dataset"])
        command = ["bash", "-ec", recipe["sh"]]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, f"{title}: {result.stderr}"
    for made in ("runs/classifier/model/classes.json", "answers.jsonl", "chat-model/model.safetensors"):
        assert (tmp_path / made).exists()
    adapter = json.loads((tmp_path / "runs/dpo/model/model_weights/adapter_config.json").read_text())
    assert adapter["r"] == 16  # the SFT adapter's, not the default


def test_the_large_recipe_fits_its_cards(finetune, tmp_path):
    recipe = RECIPES[LARGE_RECIPE]
    model = tmp_path / write_config(recipe, tmp_path)["base_model"]
    model.mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(LLAMA3_70B))
    _, *arguments = shlex.split(recipe["sh"].splitlines()[0], comments=True)
    plan = json.loads(finetune(*arguments, "--json", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}).stdout)
    assert plan["peak_memory_gib"] <= 22


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in relative_links(page) if not resolves(link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in relative_links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in listed] == []
