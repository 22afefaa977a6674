"""Cards that only one process at a time may open, as clusters set them."""

import fcntl
import json

import pytest

EXCLUSIVE = {"SIMULATED_GPU_MODE": "exclusive"}
SHORT = {"trainer.epochs": 1}


def test_doctor_passes_and_says_what_it_could_not_check(finetune, card):
    lines = finetune("doctor", "--json", env=card("t4").variables() | EXCLUSIVE).stdout.splitlines()
    checks = {check["check"]: check for check in map(json.loads, lines)}
    assert all(check["ok"] for check in checks.values()) and "agree with their reference" in checks["GPU 0"]["detail"]
    assert "not checked" in checks["NCCL"]["detail"] and "exclusive-process" in checks["NCCL"]["detail"]


def test_two_processes_on_one_card_are_refused(finetune, card, train, prepare):
    arguments, directory = prepare(SHORT, nproc=2)
    trained = train(SHORT, "--device", "cpu").directory
    for command in (
        ["train", *arguments],
        ["sweep", *arguments, "--grid", "adapter.r=1,2"],
        ["sweep", *arguments, "--grid", "backend.type=fsdp"],
        ["validate", "--plan", *arguments[:2], "--nproc", 2],
        ["evaluate", "--model_path", trained, "--nproc", 2],
        ["doctor", "--nproc", 2],
    ):
        log = finetune(*command, env=card().variables() | EXCLUSIVE, code=2).stderr
        assert "GPU 0 is in exclusive-process mode" in log and "Lower --nproc to 1" in log
        assert not directory.exists()


def test_mps_lets_them_share_it(card, train, assert_as_on_cpu):
    assert_as_on_cpu(train(SHORT, nproc=2, env=card().variables() | {"SIMULATED_GPU_MODE": "mps"}))


@pytest.mark.parametrize(("cards", "arguments"), [(1, ["--max_restarts", 1]), (2, ["--backend", "fsdp"])])
def test_a_launcher_leaves_the_cards_to_its_ranks(card, train_on, assert_as_on_cpu, cards, arguments):
    assert_as_on_cpu(train_on(card(cards=cards), {}, *arguments, env=EXCLUSIVE))


def test_a_sweep_gives_up_its_card_before_it_launches_ranks(finetune, card, prepare):
    arguments, _ = prepare(SHORT, nproc=2)
    grid = ["--grid", "adapter.r=1,2", "--grid", "backend.type=local,fsdp"]
    lines = finetune("sweep", *arguments, "--json", *grid, env=card(cards=2).variables() | EXCLUSIVE).stdout
    assert [trial.get("error") or len(trial["ranks"]) for trial in map(json.loads, lines.splitlines())] == [1, 2, 1, 2]


def test_a_card_that_cannot_be_opened_says_why(card, train_on):
    h100 = card()
    with (h100.folder / "card-0").open("w") as context:
        fcntl.flock(context, fcntl.LOCK_EX)
        assert "exclusive-process mode, and another process has it" in train_on(h100, env=EXCLUSIVE, code=4).log
    assert "prohibited mode" in train_on(h100, env={"SIMULATED_GPU_MODE": "prohibited"}, code=4).log
