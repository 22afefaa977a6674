"""GRPO and PPO: against plain PyTorch on the same sampled answers, and under every backend."""

import functools
import json

import numpy as np
import pytest
import reference
import tiny
import torch
from byte_model import BOS, make_pairs
from peft import PeftModel

ROWS = [{"prompt": pair["prompt"]} for pair in make_pairs(8)]
REWARDS = [{"type": "regex", "pattern": "[a-m]"}, {"type": "regex", "pattern": "[0-9A-Z]", "weight": -0.3}]
SAMPLING = {
    "trainer.rewards": REWARDS,
    "generation": {"max_new_tokens": 7, "temperature": 0.8},
    "output_features": None,
}


def stored_batch(run):
    return json.loads(tiny.load_file(run.checkpoints[-1])["sampled_batch"].tobytes())["rollouts"]


class Policy(torch.nn.Module):
    def __init__(self, model, adapter):
        super().__init__()
        self.model = PeftModel.from_pretrained(reference.load_base(model), adapter, is_trainable=True)
        self.value_head = torch.nn.Parameter(torch.zeros(64))

    def forward(self, rollouts):
        """The answers' log-probabilities and values, end to end."""
        log_probabilities, values = [], []
        for rollout in rollouts:
            answer = torch.tensor(rollout["tokens"])
            ids = torch.tensor([[BOS, *ROWS[rollout["row"]]["prompt"].encode(), *answer[:-1]]])
            output = self.model(ids, output_hidden_states=True)
            logits = output.logits[0, -len(answer) :] / 0.8
            log_probabilities.append(logits.log_softmax(1).gather(1, answer[:, None])[:, 0])
            values.append(output.hidden_states[-1][0, -len(answer) :] @ self.value_head)
        return torch.cat(log_probabilities), torch.cat(values)


def estimate_advantages(rewards, values, gamma=0.9, lam=0.95):
    deltas = rewards + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
    return torch.stack(
        [(deltas[t:] * (gamma * lam) ** torch.arange(len(deltas) - t)).sum() for t in range(len(deltas))]
    )


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_steps_are_pytorchs(learn, byte_model, start, kind):
    """Two batches, of three steps each. Plain SGD makes the adapter the sum of the gradients."""
    changes = SAMPLING | reference.pretrained(start) | {"trainer.type": kind, f"trainer.{kind}_iterations": 3}
    changes |= {
        "trainer.beta": 0.2,
        "trainer.ppo_gamma": 0.9,
        "trainer.learning_rate": 0.3,
        "trainer.optimizer.type": "sgd",
    }
    changes |= {"validation_set": None, "trainer.gradient_clipping.clipglobalnorm": 1000}
    first = learn(ROWS, changes | {"trainer.max_updates": 3})
    batches = [stored_batch(first)]
    run = learn(ROWS, changes | {"trainer.max_updates": 6}, "--resume", directory=first.directory)
    batches.append(stored_batch(run))

    policy, frozen = Policy(byte_model, start), Policy(byte_model, start)
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    figures, clipped = [], 0
    for batch in batches:
        lengths = [len(rollout["tokens"]) for rollout in batch]
        rewards = torch.tensor([rollout["reward"] for rollout in batch])
        with torch.no_grad():
            (old, old_values), (base, _) = policy(batch), frozen(batch)
        if kind == "grpo":
            groups = rewards.view(-1, 4)
            advantages = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)
            advantages = advantages.flatten().repeat_interleave(torch.tensor(lengths))
        else:
            by_token = 0.2 * (base - old)
            by_token[torch.tensor(lengths).cumsum(0) - 1] += rewards
            advantages = torch.cat(list(map(estimate_advantages, by_token.split(lengths), old_values.split(lengths))))
            returns = advantages + old_values
            advantages = (advantages - advantages.mean()) / advantages.std()
        for _ in range(3):
            now, values = policy(batch)
            ratio, delta = (now - old).exp(), base - now
            loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            clipped += ((ratio - 1).abs() > 0.2).sum()
            kl = delta.exp() - delta - 1
            if kind == "grpo":
                loss = loss + 0.2 * kl
            else:
                near = values.clamp(old_values - 0.2, old_values + 0.2)
                loss = loss + 0.1 * torch.max((values - returns) ** 2, (near - returns) ** 2) / 2
            loss.mean().backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters, 1000)
            figures.append([loss.mean().item(), norm.item(), kl.mean().item(), rewards.mean().item(), np.mean(lengths)])
            torch.optim.SGD(parameters, 0.3).step()
            policy.zero_grad()

    assert clipped > 0
    ours = np.transpose([run.column(key) for key in ("loss", "grad_norm", "kl", "reward", "response_tokens")])
    np.testing.assert_allclose(ours, figures, rtol=1e-3, atol=1e-5, equal_nan=False)
    before = tiny.load_file(start / "adapter_model.safetensors")
    assert set(run.adapter) == set(before)
    for name, parameter in reference.trained(policy.model).items():
        tiny.assert_close(run.adapter[name] - before[name], parameter.detach().numpy() - before[name], 1e-3, name)


@pytest.fixture(scope="module")
def plain(learn):
    return functools.cache(lambda kind: learn(ROWS, SAMPLING | {"trainer.type": kind, "quantization.bits": 8}))


@pytest.mark.parametrize(
    ("kind", "nproc", "changes"),
    [
        ("grpo", 1, {"trainer.share_prefix": False, "trainer.pass_tokens": 1}),
        ("grpo", 3, {}),
        ("grpo", 3, {"backend.type": "fsdp"}),
        ("grpo", 2, {"backend.type": "pipeline"}),
        ("ppo", 2, {"backend.type": "fsdp", "trainer.recompute": "full"}),
        ("ppo", 2, {"backend": {"type": "pipeline", "device_map": ["0-1", "2"], "max_memory": ["20MiB", "30MiB"]}}),
    ],
)
def test_answers_and_losses_do_not_depend_on_the_ranks(learn, plain, kind, nproc, changes):
    run = learn(ROWS, SAMPLING | {"trainer.type": kind, "quantization.bits": 8} | changes, nproc=nproc)
    assert run.column("sample") == plain(kind).column("sample")
    for key, event in [("loss", "update"), ("grad_norm", "update"), ("reward", "update"), ("reward", "evaluation")]:
        np.testing.assert_allclose(run.column(key, event), plain(kind).column(key, event), 1e-3, 1e-5, equal_nan=False)


@pytest.mark.parametrize(("kind", "stop"), [("grpo", 2), ("ppo", 6)])
def test_resuming_is_exact_even_within_a_batch(learn, plain, kind, stop):
    changes = SAMPLING | {"trainer.type": kind, "quantization.bits": 8}
    part = learn(ROWS, changes | {"trainer.max_updates": stop})
    resumed = learn(ROWS, changes, "--resume", directory=part.directory)
    assert resumed.summary["resumed_from_update"] == stop
    assert resumed.column("loss") == plain(kind).column("loss")
    hotter = learn(ROWS, changes | {"generation.temperature": 2}, "--resume", directory=part.directory, code=2)
    assert "generation.temperature: was 0.8, is now 2" in hotter.log


def test_a_groups_prompt_is_computed_once_and_the_report_shows_its_answers(plain, lines):
    run = plain("grpo")
    prompts = 2 * sum(1 + len(row["prompt"]) for row in ROWS)
    assert run.summary["tokens"] - run.summary["computed_tokens"] >= 3 * prompts
    assert run.summary["peak_memory_gib"] <= run.summary["plan"]["peak_memory_gib"]
    report = (run.directory / "report.html").read_text()
    assert "Answers sampled in training" in report and 'aria-label="reward"' in report
    (scores,) = lines("evaluate", "--model_path", run.directory)
    assert scores["reward"] == pytest.approx(run.summary["validation_metrics"]["reward"])
    assert "reward" in scores["base"]


def test_the_reward_rises(learn):
    changes = SAMPLING | {
        "trainer.type": "grpo",
        "trainer.epochs": 15,
        "trainer.learning_rate": 0.01,
        "trainer.grpo_beta": 0,
    }
    rewards = learn(ROWS, changes).column("reward")
    assert np.mean(rewards[-4:]) > np.mean(rewards[:4]) + 0.4


def test_groups_without_spread_are_counted(learn):
    run = learn(ROWS, SAMPLING | {"trainer.type": "grpo", "trainer.rewards": [{"type": "regex", "pattern": "^"}]})
    assert run.column("groups_without_spread") == [4] * 4
    assert "had the same reward" in run.log


def test_a_reward_run_scores_the_answers(learn, lines, rows_file):
    scorer = learn(make_pairs(), {"trainer.type": "reward"})
    rewards = [{"type": "model", "path": scorer.directory, "weight": 2}]
    changes = SAMPLING | {
        "trainer.type": "ppo",
        "trainer.rewards": rewards,
        "trainer.ppo_iterations": 1,
        "backend.type": "pipeline",
    }
    samples = learn(ROWS, changes, nproc=2).column("sample")
    answers = rows_file([{"prompt": sample["prompt"], "chosen": sample["response"]} for sample in samples])
    scores = [2 * line["score"] for line in lines("predict", "--model_path", scorer.directory, "--dataset", answers)]
    tiny.assert_close([sample["reward"] for sample in samples], scores, 1e-4)
