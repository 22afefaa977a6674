"""The built-in rewards, and --reward_command."""

import json
import math
import shlex
import signal
import sys

import pytest
import tiny
from jobs import alive, wait_until

ROWS = [{"prompt": f"say {index}", "chosen": str(index), "note": {"id": index}} for index in range(8)]
GRPO = {"trainer.type": "grpo", "generation.max_new_tokens": 4, "validation_set": None}
ANSWERS = {
    "a": " yes\n",
    "b": "1 or -1,234.50.",
    "c": "3-4",
    "d": '{"k": 1}',
    "e": "[1]",
}


@pytest.fixture(scope="module")
def scripted(learn):
    """A model that gives ANSWERS."""
    rows = [{"prompt": prompt, "chosen": answer} for prompt, answer in ANSWERS.items()]
    run = learn(
        rows,
        {
            "trainer.epochs": 150,
            "trainer.effective_batch_size": 5,
            "trainer.learning_rate": 0.01,
            "validation_set": None,
            "adapter.r": 16,
        },
    )
    return {"adapter": {"type": "lora", "pretrained_adapter_weights": run.summary["adapter"]}}


@pytest.mark.parametrize(
    ("rewards", "targets", "expected"),
    [
        (None, ["yes ", "1", "3-4", "", "1"], [1, 0, 1, 0, 0]),
        ([{"type": "number"}], ["0", "so #### -1234.5", "4.0", "2", "1"], [0, 1, 1, 0, 1]),
        ([{"type": "json"}, {"type": "json", "keys": ["k"], "weight": 2}], "00000", [0, 0, 0, 3, 1]),
        ([{"type": "regex", "pattern": r"(?i)YES|\d$"}], "00000", [1, 0, 1, 0, 0]),
        ([{"type": "length", "target": 5}], "00000", [0, -2, -0.4, -0.6, -0.4]),
    ],
)
def test_built_in_rewards(learn, scripted, rewards, targets, expected):
    rows = [{"prompt": prompt, "chosen": target} for prompt, target in zip(ANSWERS, targets, strict=True)]
    changes = {
        "trainer.rewards": rewards,
        "trainer.learning_rate": 0,
        "trainer.effective_batch_size": 1,
        "trainer.epochs": 1,
    }
    run = learn(rows, GRPO | scripted | changes | {"generation": {"top_k": 1, "max_new_tokens": 20}})
    assert [sample["response"] for sample in run.column("sample")] == list(ANSWERS.values())
    assert run.column("reward") == pytest.approx(expected)


def test_answers_that_hit_the_cap_are_counted(learn, scripted):
    rows = [{"prompt": prompt, "chosen": "0"} for prompt in "bcde"]
    run = learn(rows, GRPO | scripted | {"trainer.max_updates": 1, "generation": {"top_k": 1, "max_new_tokens": 4}})
    assert run.column("truncated_share") == [0.5]


def test_rewards_see_the_tokens_that_were_taught(learn, lines, rows_file):
    rows = [{"prompt": "a", "chosen": "<sum>4</sum>"}, {"prompt": "b", "chosen": "<sum>7</sum>"}]
    tokens = {"model_parameters.new_tokens": ["<sum>", "</sum>"], "validation_set": None}
    first = learn(rows, tokens | {"trainer.epochs": 60, "trainer.learning_rate": 0.01})
    changes = {"adapter": {"type": "lora", "pretrained_adapter_weights": first.summary["adapter"]}}
    changes |= tokens | {"trainer.max_updates": 1, "trainer.learning_rate": 0, "generation": {"top_k": 1}}
    rewarded = learn(rows, GRPO | changes)
    assert rewarded.column("reward") == [1]
    for run in (rewarded, learn([{"prompt": "c", "chosen": "no tags"}], changes)):
        answers = lines("predict", "-m", run.directory, "--dataset", rows_file(rows))
        assert [line["response"] for line in answers] == [row["chosen"] for row in rows]


@pytest.fixture
def command(tmp_path):
    """A reward command that keeps its lines and its process id, and runs `body` for line `count`."""

    def make(body):
        script = tmp_path / "reward.py"
        script.write_text(
            "import json, os, sys, time\n"
            f"open({str(tmp_path / 'pids')!r}, 'a').write(f'{{os.getpid()}} ')\n"
            "for count, line in enumerate(sys.stdin):\n"
            f"    open({str(tmp_path / 'lines')!r}, 'a').write(line)\n"
            f"    {body}\n"
        )
        return ["--reward_command", f"true && {shlex.quote(sys.executable)} {script}; true"]

    yield make
    wait_until(lambda: not any(map(alive, (tmp_path / "pids").read_text().split())), 5)


def test_a_command_gets_each_answer_with_its_row(learn, command, tmp_path, finetune):
    flags = command("print(len(json.loads(line)['response']) + json.loads(line)['row']['note']['id'])")
    run = learn(ROWS, GRPO, *flags, nproc=2)
    lines = [json.loads(line) for line in (tmp_path / "lines").read_text().split("\n")[:-1]]
    assert len((tmp_path / "pids").read_text().split()) == 1
    assert [(line["prompt"], line["row"]) for line in lines] == [
        (row["prompt"], row) for row in ROWS * 2 for _ in range(4)
    ]
    assert run.column("reward")[0] == pytest.approx(sum(len(line["response"]) for line in lines[:16]) / 16 + 1.5)
    assert "reward.py" not in (run.directory / "config.yaml").read_text()
    assert "Pass it again" in finetune("evaluate", "-m", run.directory, "--split", "training", code=2).stderr
    finetune("evaluate", "-m", run.directory, "--split", "training", *flags)
    assert "--reward_command: was true" in learn(ROWS, GRPO, "--resume", directory=run.directory, code=2).log


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_a_command_may_abstain(learn, command, kind):
    flags = command("print(['null', 1, 3, 'null'][count % 4] if count < 16 else 'null')")
    run = learn(ROWS, GRPO | {"trainer.type": kind, "trainer.max_updates": 1}, *flags)
    assert run.column("reward") == [2] and math.isfinite(run.column("loss")[0])
    stored = json.loads(tiny.load_file(run.checkpoints[-1])["sampled_batch"].tobytes())["rollouts"][:4]
    if kind == "grpo":
        step = 1 / (math.sqrt(2) + 1e-4)
        assert [rollout["advantages"][0] for rollout in stored] == pytest.approx([0, -step, step, 0])
        silent = learn(
            ROWS, GRPO | {"trainer.max_updates": 3}, *command("print('null')"), "--resume", directory=run.directory
        )
        assert silent.column("reward") == [2, None, None]
    else:
        assert [rollout["reward"] for rollout in stored] == [2, 1, 3, 2]


@pytest.mark.parametrize(
    ("fault", "message", "nproc"),
    [
        ("print('nan')", "wrote `nan`, which is not a finite number", 1),
        ("print('loading \\x1b[2J')", "wrote `loading \\x1b[2J`", 2),
        ("sys.exit(1)", "ended without answering", 1),
        ("time.sleep(600)", "has not answered in 2 s", 2),
    ],
)
def test_a_faulty_command_stops_the_run_with_a_checkpoint(learn, command, fault, message, nproc):
    flags = command(f"{fault} if count == 20 else print(count % 3)")
    run = learn(ROWS, GRPO, *flags, "--reward_timeout", 2, nproc=nproc, code=3)
    assert message in run.log and '{"prompt":"say 5"' in run.log
    assert run.checkpoints[-1].name == "update-00000001.safetensors"
    resumed = learn(ROWS, GRPO, *command("print(count % 3)"), "--resume", directory=run.directory)
    assert resumed.summary["resumed_from_update"] == 1 and resumed.summary["updates"] == 4


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_command_never_outlives_its_run(background, prepare, byte_model, rows_file, command, tmp_path, stop):
    arguments, directory = prepare(GRPO | {"base_model": byte_model, "training_set": rows_file(ROWS)})
    job = background(*arguments, *command("time.sleep(600)"))
    wait_until((tmp_path / "lines").exists)
    job.process.send_signal(stop)
    job.expect(-stop if stop == signal.SIGKILL else 128 + stop)
    assert len(tiny.Run(directory).checkpoints) == (stop == signal.SIGTERM)


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"trainer.rewards": [{"type": "regex"}]}, 2, "is required for `type: regex`"),
        ({"trainer.rewards": [{"type": "regex", "pattern": "("}]}, 2, "not a regular expression"),
        ({"trainer.rewards": [{"pattern": "a"}]}, 2, "belongs to `type: regex`"),
        ({"trainer.reward_command": "ls"}, 2, "unknown key"),
        ({"generation.do_sample": False}, 2, "needs samples"),
        ({"output_features": [{"name": "absent"}]}, 3, "this row has no text there"),
    ],
)
def test_rewards_that_cannot_work_are_refused(learn, changes, code, message):
    assert message in learn(ROWS, GRPO | changes, code=code).log
