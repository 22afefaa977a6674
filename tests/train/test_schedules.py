"""Learning rates, against PyTorch's schedulers where Ludwig uses those."""

import math

import numpy as np
import pytest
import tiny
import torch
import transformers
from torch.optim import lr_scheduler

RATE, STEPS = 0.01, 20
STEP_NUMBERS = np.arange(STEPS)
EVERY_BATCH_A_STEP = {"trainer.batch_size": 6, "trainer.epochs": 5}


def optimizer():
    return torch.optim.SGD([torch.zeros(1)], lr=RATE)


def rates_of(scheduler):
    rates = []
    for _ in range(STEPS):
        rates += scheduler.get_last_lr()
        scheduler.optimizer.step()
        scheduler.step()
    return np.array(rates) / RATE


SCHEDULES = {
    "linear": ({"warmup_fraction": 0.2}, lambda: np.minimum(STEP_NUMBERS / 4, (20 - STEP_NUMBERS) / 16)),
    "exponential": (
        {"decay_rate": 0.5, "decay_steps": 8, "staircase": True},
        lambda: 0.5 ** np.ceil(1 + STEP_NUMBERS / 8),
    ),
    "cosine": (
        {"t_mult": 2, "eta_min": 0.001},
        lambda: rates_of(lr_scheduler.CosineAnnealingWarmRestarts(optimizer(), 4, 2, 0.001)),
    ),
    "one_cycle": (
        {"max_lr": 0.02},
        lambda: rates_of(lr_scheduler.OneCycleLR(optimizer(), 0.02, STEPS, cycle_momentum=False)),
    ),
    "inverse_sqrt": ({"inverse_sqrt_warmup_steps": 4}, lambda: np.maximum(STEP_NUMBERS, 4) ** -0.5),
    "polynomial": ({"polynomial_power": 2, "polynomial_end_lr": 0.1}, lambda: 0.9 * (1 - STEP_NUMBERS / 20) ** 2 + 0.1),
    "wsd": (
        {"wsd_warmup_fraction": 0.1, "wsd_stable_fraction": 0.7},
        lambda: [0, 0.5, *[1] * 14, *((1 + math.cos(math.pi * step / 4)) / 2 for step in range(4))],
    ),
}


@pytest.mark.parametrize("decay", SCHEDULES)
def test_decay(train, decay):
    settings, factors = SCHEDULES[decay]
    run = train(EVERY_BATCH_A_STEP | {"trainer.learning_rate_scheduler": settings | {"decay": decay}})
    tiny.assert_close(run.column("learning_rate"), RATE * np.array(factors()), 1e-9)


def test_plateaus_cut_the_rate_so_many_times(train, tmp_path):
    noise = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(3, 100, (5, 20)).tolist()]
    settings = {"reduce_on_plateau": 2, "reduce_on_plateau_patience": 1, "reduce_on_plateau_rate": 0.5}
    changes = {"trainer.learning_rate_scheduler": settings | {"reduce_eval_split": "validation"}, "trainer.epochs": 12}
    run = train(changes | {"validation_set": tiny.write_rows(tmp_path / "noise.jsonl", noise)})
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer(), factor=0.5, patience=1, min_lr=RATE / 4)
    expected = []
    for loss in run.column("loss", "evaluation"):
        expected += [scheduler.optimizer.param_groups[0]["lr"]] * 4
        scheduler.step(loss)
    assert run.column("learning_rate") == pytest.approx(expected) and expected[-1] == RATE / 4
    assert "reduce_eval_split" in train(changes | {"validation_set": None}, code=2).log


@pytest.mark.parametrize("fraction", [0.13, 0.5])
@pytest.mark.parametrize("decay", ["cosine_once", "polynomial"])
def test_decays_that_are_hugging_faces(train, decay, fraction):
    settings = {"decay": decay, "warmup_fraction": fraction, "polynomial_power": 2, "polynomial_end_lr": 0.1}
    run = train({"trainer.max_updates": STEPS, "trainer.batch_size": 2, "trainer.learning_rate_scheduler": settings})
    warmup, rates = math.ceil(fraction * STEPS), np.array(run.column("learning_rate")) / RATE
    if decay == "cosine_once":
        tiny.assert_close(
            rates, rates_of(transformers.get_cosine_schedule_with_warmup(optimizer(), warmup, STEPS)), 1e-9
        )
    else:  # whose warm-up is Ludwig's, which is not rounded
        theirs = transformers.get_polynomial_decay_schedule_with_warmup(optimizer(), warmup, STEPS, RATE / 10, 2)
        tiny.assert_close(rates[warmup:], rates_of(theirs)[warmup:], 1e-9)
    assert rates.max() <= 1 + 1e-12 and "counts batches" not in run.log and "restarts" not in run.log


def test_ludwigs_surprising_meanings_get_a_note(train):
    changes = {"trainer.train_steps": 20, "trainer.batch_size": 2, "trainer.learning_rate_scheduler.decay": "cosine"}
    log = train(changes).log
    assert "20 of them make 7 steps" in log
    tiny.assert_says(log, "restarts at the peak rate after 4 steps.*cosine_once")
    assert "restarts" not in train(changes | {"trainer.learning_rate_scheduler.t_0": 6}).log
