"""backend.replicas: data-parallel copies of a pipeline or of an fsdp group. Four ranks train as one does."""

import json
import os
import signal

import pytest
import reference
import tiny
from byte_model import make_pairs, write_byte_model
from jobs import children_of, free_port, wait_until
from workloads import DENSE, model_folder

SMALL = {"trainer.pass_tokens": 40}


def two_of(backend):
    return {"backend.type": backend, "backend.replicas": 2}


@pytest.fixture(scope="module")
def single(train):
    return train()


@pytest.mark.parametrize(
    ("changes", "nproc", "busy_ranks"),
    [
        (two_of("fsdp") | SMALL, 4, [0, 1, 2, 3]),
        (two_of("pipeline") | SMALL | {"backend.device_map": ["0", "1-2"]}, 4, [0, 2]),
        ({"backend.type": "pipeline", "backend.replicas": 3}, 3, [0, 1, 2]),  # an epoch's last step has two rows
    ],
)
def test_losses_equal_one_ranks(train, single, changes, nproc, busy_ranks):
    run = train(changes, nproc=nproc)
    tiny.assert_same_training(run, single)
    ranks = run.summary["ranks"]
    assert [rank["rank"] for rank in ranks if rank["rows"] > 0] == busy_ranks
    assert sum(rank["rows"] for rank in ranks) == 40
    assert len({rank["adapter_sha256"] for rank in ranks}) == 1
    size = nproc // changes["backend.replicas"]
    held = [rank["weight_bytes"] for rank in ranks]
    assert held[size:] == held[:-size] and (size == 1 or max(held) < single.summary["ranks"][0]["weight_bytes"])


def test_a_checkpoint_resumes_on_any_shape(train, finetune, single):
    run = train(two_of("fsdp") | {"trainer.max_updates": 3}, nproc=4)
    train(two_of("pipeline") | {"trainer.max_updates": 6}, "--resume", nproc=4, directory=run.directory)
    assert finetune("evaluate", "--model_path", run.directory, "--json").stdout  # on one rank
    train({}, "--resume", directory=run.directory)
    assert run.summary["resumed_from_update"] == 6
    tiny.assert_close(run.column("loss"), single.column("loss"), 1e-4)


def test_the_routers_loss_counts_every_replicas_tokens(train, tmp_path):
    changes = {"base_model": reference.write_family(tmp_path, "qwen2_moe"), "adapter.dropout": 0, "trainer.epochs": 1}
    changes |= {"adapter.target_parameters": ["gate.weight"], "trainer.router_aux_loss_coef": 0.5}
    changes |= {"trainer.learning_rate": 0.002}
    run, expected = train(changes | two_of("pipeline") | SMALL, nproc=4), train(changes)
    tiny.assert_same_training(run, expected)
    tiny.assert_close(run.column("router_aux_loss"), expected.column("router_aux_loss"), 1e-4)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("pairs"), make_pairs(9)
    changes = {"base_model": write_byte_model(folder / "model"), "output_features": [{"name": "chosen"}]}
    changes |= {"training_set": tiny.write_rows(folder / "training.jsonl", rows[3:]), "adapter.dropout": 0}
    changes |= {"validation_set": tiny.write_rows(folder / "validation.jsonl", rows[:3])}
    return changes | {"trainer.learning_rate": 0.003, "generation.max_new_tokens": 5}


@pytest.mark.parametrize("backend", ["fsdp", "pipeline"])
def test_preferences_and_generated_answers(train, pairs, backend):
    changes = pairs | {"trainer.type": "dpo", "trainer.validation_metric": "chrf"}
    run, expected = train(changes | two_of(backend), nproc=4), train(changes)
    tiny.assert_same_training(run, expected, 1e-3)
    assert run.column("chrf", "evaluation") == expected.column("chrf", "evaluation")


@pytest.mark.parametrize(("kind", "backend"), [("grpo", "fsdp"), ("ppo", "pipeline")])
def test_each_replica_samples_its_own_prompts_and_has_its_own_reward_model(train, pairs, kind, backend):
    """The reward model has three layers, and so could not be one pipeline of four ranks."""
    rewards = [{"type": "model", "path": train(pairs | {"trainer.type": "reward"}).directory}]
    changes = pairs | {"trainer.type": kind, "trainer.rewards": rewards, "output_features": None}
    run, expected = train(changes | two_of(backend), nproc=4), train(changes)
    assert [each["response"] for each in run.column("sample")] == [e["response"] for e in expected.column("sample")]
    for key in ("reward", "grad_norm"):
        tiny.assert_close(run.column(key), expected.column(key), 1e-3, key)
    assert run.summary["ranks"][0]["rows"] > 0 and run.summary["ranks"][2]["rows"] > 0


def test_a_signal_saves_and_a_lost_rank_is_named(prepare, background):
    arguments, directory = prepare(two_of("fsdp") | SMALL | {"trainer.epochs": 100000}, nproc=4)
    job = background(*arguments)
    wait_until(lambda: tiny.steps_logged(directory) >= 2)
    os.kill(job.pid, signal.SIGTERM)
    job.expect(143)
    done = tiny.Run(directory).summary["updates"]
    job = background(*arguments, "--resume")
    wait_until(lambda: tiny.steps_logged(directory) > done)
    os.kill(max(children_of(job.pid)), signal.SIGKILL)
    tiny.assert_says(job.expect(4).log, rf"(?s)resuming after step {done}\n.*error: rank \d was killed")


def test_sruns_tasks_on_two_nodes_put_a_replica_on_each(prepare, background, single):
    arguments, directory = prepare(two_of("fsdp"), nproc=2)
    meeting = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    step = ["env", "SLURM_JOB_ID=7", "SLURM_STEP_ID=0", "SLURM_NTASKS=2", "SLURM_STEP_NUM_NODES=2", "SLURM_LOCALID=0"]
    nodes = [[*step, "SLURM_STEP_NODELIST=n[1-2]", f"SLURM_PROCID={node}", f"SLURM_NODEID={node}"] for node in (0, 1)]
    for job in [background(*arguments, *meeting, prefix=node) for node in nodes]:
        job.expect(0)
    assert len(tiny.Run(directory).summary["ranks"]) == 4
    tiny.assert_same_training(tiny.Run(directory), single)


@pytest.mark.parametrize(
    ("changes", "flags", "says"),
    [
        (two_of("local"), [], "backend.replicas: needs backend.type fsdp or pipeline"),
        ({"backend.type": "fsdp", "backend.replicas": 0}, [], "backend.replicas: "),
        (two_of("fsdp"), ["--plan", "--nproc", 3], "2 replicas cannot have equal shares of this run's 3 ranks"),
        (two_of("pipeline") | {"backend.device_map": [0, 1, 2]}, ["--plan", "--nproc", 4], "each replica has 2"),
        (two_of("pipeline"), ["--plan", "--nproc", 8], "a pipeline of 4 ranks needs as many layers"),
    ],
)
def test_a_shape_that_cannot_be_is_refused_at_validation(finetune, prepare, changes, flags, says):
    assert says in finetune("validate", *prepare(changes)[0][:2], *flags, code=2).stderr


def test_a_replica_is_planned_like_a_run_of_its_size(finetune, prepare, tmp_path):
    model = {"base_model": model_folder(DENSE.model, tmp_path, False), "trainer.precision": None}

    def plan(changes, *flags, code=0):
        config = prepare(model | changes)[0][:2]
        return finetune("validate", *config, "--gpu", "12GB", "--max_length", 512, "--json", *flags, code=code)

    for backend in ({"type": "fsdp"}, {"type": "pipeline", "max_memory": ["4GiB"]}):
        one = json.loads(plan({"backend": backend}, "--nproc", 2).stdout)
        changes = {"backend": backend | {"replicas": 4}, "trainer.effective_batch_size": 24}
        assert (
            json.loads(plan(changes, "--nproc", 4, "--nnodes", 2, "--node_rank", 0, "--master_addr", "node0").stdout)[
                "stages"
            ]
            == one["stages"]
        )
    changes = {"backend": {"type": "fsdp", "replicas": 4}, "quantization": None, "trainer.offload_base": False}
    refusal = plan(changes, "--nproc", 4, code=4).stderr
    assert "would do too: backend.replicas: 1;" in refusal
