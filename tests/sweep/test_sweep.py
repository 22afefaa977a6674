"""finetune sweep, and the shell sweep."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import tiny
import yaml
from byte_model import write_byte_model
from jobs import children_of, wait_until

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def sweep(finetune, prepare):
    def run(changes, *args, nproc=1, directory=None, code=0):
        arguments, directory = prepare({"trainer.epochs": 1} | changes, nproc, directory)
        result = finetune("sweep", *arguments, "--json", *args, code=code)
        trials = sorted(map(json.loads, result.stdout.splitlines()), key=lambda line: line["trial"])
        return trials, directory, result.stderr

    return run


def run_of(trial):
    return tiny.Run(Path(trial["run_directory"]))


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_trial_equals_the_same_run_made_alone(sweep, train, nproc):
    grid = ["--grid", "trainer.learning_rate=1e-3,0.01", "--grid", "adapter.target_modules=[q_proj,v_proj],all-linear"]
    trials, directory, log = sweep({"trainer.deterministic": True}, *grid, nproc=nproc)
    assert [list(trial["parameters"].values()) for trial in trials] == [
        [rate, targets] for rate in (0.001, 0.01) for targets in (["q_proj", "v_proj"], "all-linear")
    ]
    for trial in trials[2:]:
        alone = train(trial["parameters"] | {"trainer.epochs": 1, "trainer.deterministic": True})
        assert run_of(trial).adapter_file.read_bytes() == alone.adapter_file.read_bytes()
    assert sum("loading" in path.read_text() for path in directory.glob("trials/*.log")) <= nproc

    ranked = json.loads((directory / "hyperopt_statistics.json").read_text())["hyperopt_results"]
    assert [entry["metric_score"] for entry in ranked] == sorted(trial["validation_loss"] for trial in trials)
    best = yaml.safe_load((directory / "best_config.yaml").read_text())
    assert best["trainer"]["learning_rate"] == ranked[0]["parameters"]["trainer.learning_rate"]
    assert "validation loss  trainer.learning_rate" in log
    assert 'href="./trial_3/report.html"' in (directory / "report.html").read_text()


def test_trials_with_other_bases_and_backends(sweep, train):
    trials, _, _ = sweep({}, "--grid", "quantization.bits=4,8", "--grid", "backend.type=local,fsdp", nproc=2)
    assert [len(trial["ranks"]) for trial in trials] == [1, 2, 1, 2]
    for trial in trials[1:3]:
        tiny.assert_same_training(run_of(trial), train(trial["parameters"] | {"trainer.epochs": 1}))


def test_ludwigs_spaces(sweep):
    spaces = {
        "trainer.learning_rate": {"space": "loguniform", "lower": 1e-4, "upper": 1e-2},
        "adapter.dropout": {"space": "quniform", "lower": 0, "upper": 0.3, "q": 0.1},
        "adapter.r": {"space": "randint", "lower": 2, "upper": 4},
        "adapter.alpha": {"space": "grid_search", "values": [4, 8]},
        ".": {
            "space": "choice",
            "categories": [{"trainer": {"optimizer": {"type": name}}} for name in ("sgd", "lion")],
        },
    }
    section = {"parameters": spaces, "executor": {"type": "ray", "num_samples": 6}, "goal": "maximize"}
    trials, directory, _ = sweep({"hyperopt": section})
    drawn = {key: {trial["parameters"][key] for trial in trials} for key in trials[0]["parameters"]}
    assert len(drawn["trainer.learning_rate"]) == 12 and min(drawn["trainer.learning_rate"]) < 1e-3
    assert all(1e-4 <= rate <= 1e-2 for rate in drawn["trainer.learning_rate"])
    assert drawn["adapter.dropout"] <= {0, 0.1, 0.2, 0.3} and drawn["adapter.r"] == {2, 3}
    assert drawn["trainer.optimizer.type"] == {"sgd", "lion"}
    best = json.loads((directory / "hyperopt_statistics.json").read_text())["hyperopt_results"][0]
    assert best["metric_score"] == max(trial["validation_loss"] for trial in trials)
    assert sweep({"hyperopt": section}, "--resume", directory=directory)[0] == trials


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ["--grid", "adapter.r=4,0"], "1 of the 2 trials cannot run.*\n.*trial 1"),
        ({}, ["--grid", "adapter.rank=4"], "unknown key"),
        ({}, ["--grid", "adapter.r"], "KEY=A,B"),
        ({}, [], "nothing to sweep"),
        ({"hyperopt": {"parameters": {"adapter.r": {"space": "randint", "lower": 2}}}}, [], "`upper`"),
        ({"hyperopt.search_alg.type": "optuna"}, ["--grid", "adapter.r=4"], "`optuna` is not supported"),
    ],
)
def test_nothing_starts_unless_every_trial_is_valid(sweep, changes, flags, message):
    _, directory, log = sweep(changes, *flags, code=2)
    tiny.assert_says(log, message)
    assert not directory.exists()


def test_it_resumes_from_a_release_with_fewer_settings(sweep):
    trials, directory, _ = sweep({}, "--grid", "adapter.r=2")
    stored = directory / "trials/trial_0.yaml"
    assert "  kernels: auto\n" in stored.read_text()
    stored.write_text(stored.read_text().replace("  kernels: auto\n", ""))
    assert "other settings" in sweep({}, "--grid", "adapter.r=3", "--resume", directory=directory, code=2)[2]
    assert sweep({}, "--grid", "adapter.r=2", "--resume", directory=directory)[0] == trials


def test_a_failed_trial_does_not_stop_the_rest(sweep):
    trials, _, _ = sweep({"trainer.optimizer.type": "adamw"}, "--grid", "trainer.optimizer.weight_decay=1e20,0")
    assert [trial["status"] for trial in trials] == ["failed", "finished"] and "diverged" in trials[0]["error"]


def test_a_killed_worker_and_an_interruption_are_resumed(sweep, prepare, background, train):
    changes, grid = {"trainer.epochs": 30, "trainer.deterministic": True}, ["--grid", "adapter.r=2,3,4"]
    arguments, directory = prepare(changes)
    job = background("sweep", *arguments, *grid, "--json")
    wait_until(lambda: tiny.Run(directory / "trial_0").checkpoints)
    os.kill(children_of(job.pid)[0], signal.SIGKILL)
    wait_until(lambda: tiny.Run(directory / "trial_1").checkpoints)
    os.killpg(job.pid, signal.SIGINT)
    tiny.assert_says(job.expect(130).log, "(?s)trial 0.*failed.*SIGKILL.*--resume")

    sweep(changes, *grid, directory=directory, code=2)
    trials, _, _ = sweep(changes, *grid, "--resume", directory=directory)
    assert [trial["resumed_from_update"] > 0 for trial in trials] == [True, True, False]
    assert run_of(trials[1]).adapter_file.read_bytes() == train(changes | {"adapter.r": 3}).adapter_file.read_bytes()


def test_a_stopped_worker_fails_its_trial(prepare, background):
    arguments, directory = prepare({"trainer.epochs": 30})
    job = background("sweep", *arguments, "--grid", "adapter.r=2,3", "--stall_timeout", 1, "--json")
    wait_until(lambda: tiny.Run(directory / "trial_0").checkpoints)
    os.kill(children_of(job.pid)[0], signal.SIGSTOP)
    tiny.assert_says(job.expect(0).log, "(?s)--stall_timeout.*trial 0.*stopped or frozen.*trial 1.*training loss")


def test_it_does_not_resume_on_other_data(sweep, tmp_path):
    changes = {"training_set": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(8))}
    _, directory, _ = sweep(changes, "--grid", "adapter.r=2")
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(8, seed=5))
    log = sweep(changes, "--grid", "adapter.r=2,3", "--resume", directory=directory, code=3)[2]
    assert "the data has changed" in log and not (directory / "trial_1").exists()


def test_a_diverged_trial_is_tried_again(sweep):
    changes, key = {"trainer.optimizer.type": "adamw"}, "trainer.optimizer.weight_decay"
    _, directory, _ = sweep(changes, "--grid", f"{key}=0,1e20")
    trials, _, _ = sweep(changes, "--grid", f"{key}=0,0.1", "--resume", directory=directory)
    assert [trial["status"] for trial in trials] == ["finished", "finished"]


@pytest.mark.parametrize("backend", ["local", "fsdp"])
def test_trying_a_diverged_trial_again_deletes_nothing(sweep, backend):
    ruin = {"trainer.optimizer": {"type": "sgd", "weight_decay": 1e30}, "backend.type": backend}
    grid = ["--grid", "trainer.learning_rate=1"]
    _, directory, _ = sweep(ruin, *grid, code=4)
    trial = tiny.Run(directory / "trial_0")
    adapter = trial.adapter_file.read_bytes()
    for name in ("notes.txt", "notes.partial", "model/model_weights/mine.txt"):
        (trial.directory / name).write_text("mine")
    sweep(ruin, *grid, "--resume", directory=directory, code=4)
    assert (directory / "trials/trial_0.log").read_text().count("training diverged") == 2
    assert tiny.Run(trial.directory / "failed").adapter_file.read_bytes() == adapter
    for name in ("notes.txt", "notes.partial", "failed/model/model_weights/mine.txt"):
        assert (trial.directory / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("grid", "ranked"),
    [
        ("random_seed=1,2", True),
        ('prompt.template="Q: {prompt}","{prompt}?"', True),
        ("output_features.0.preprocessing.max_sequence_length=1,9", False),
        ("preprocessing.split.seed=1,2", False),
    ],
)
def test_trials_share_a_split_and_only_losses_over_the_same_labels_are_ranked(sweep, tmp_path, grid, ranked):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"q{n}", "answer": f"a{n}"} for n in range(30)])
    data = {
        "base_model": write_byte_model(tmp_path / "model"),
        "dataset": rows,
        "training_set": None,
        "validation_set": None,
    }
    trials, directory, log = sweep(data, "--grid", grid)
    assert trials[0]["validation_loss"] != trials[1]["validation_loss"]
    assert (directory / "best_config.yaml").exists() == ranked and ("not ranked" in log) != ranked


def test_the_shell_sweep(programs, environment, tiny_config, tmp_path):
    config = tiny.write_config(tmp_path / "config.yaml", tiny_config)
    variables = os.environ | environment | {"FINETUNE": str(programs / "finetune"), "RATES": "0.001 0.01", "RANKS": "2"}
    result = subprocess.run([SCRIPTS / "sweep", "--config", config], capture_output=True, env=variables, cwd=tmp_path)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 0 and len({line["run_directory"] for line in lines}) == 2
    assert [run_of(line).column("learning_rate")[0] for line in lines] == [0.001, 0.01]
