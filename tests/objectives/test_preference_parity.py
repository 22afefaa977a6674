"""Ten steps of each objective beside TRL's own trainer, in float32."""

import json
import shutil

import numpy as np
import pytest
import reference
import tiny
import torch
from byte_model import EOS, answered, make_pairs
from peft import PeftModel
from stepping import assert_same, log_ratios, sum_of, ten_steps
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

trl = pytest.importorskip("trl", reason="TRL needs Python 3.11")
datasets = pytest.importorskip("datasets")

PAIRS = make_pairs()


@pytest.fixture
def trainer_for(byte_model, start, tmp_path):
    def make(trainer, config, rows=PAIRS, model=None, **settings):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(byte_model, pad_token="\0")
        model = model or PeftModel.from_pretrained(reference.load_base(byte_model), start, is_trainable=True)
        usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
        arguments = config(str(tmp_path), per_device_train_batch_size=4, **usual | settings)
        data = datasets.Dataset.from_list(rows)
        return trainer(model=model, args=arguments, train_dataset=data, processing_class=tokenizer)

    return make


def by_trainer(trainer):
    def loss_of(rows):
        batch = trainer.data_collator([trainer.train_dataset[row] for row in rows])
        return trainer.compute_loss(trainer.model, batch)

    return ten_steps(trainer.model, loss_of)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"trainer.beta": 0.3}, {"beta": 0.3}),
        ({"trainer.dpo_loss_type": "ipo"}, {"loss_type": ["ipo"]}),
    ],
)
def test_dpo(learn, start, trainer_for, ours, theirs):
    run = learn(PAIRS, {"trainer.type": "dpo"} | reference.pretrained(start) | ours)
    trainer = trainer_for(trl.DPOTrainer, trl.DPOConfig, **theirs)
    assert_same(run, by_trainer(trainer))
    logged = trainer._metrics["train"]
    np.testing.assert_allclose(run.column("margin"), logged["rewards/margins"], atol=1e-3, equal_nan=False)
    assert run.column("preference_accuracy")[1:] == logged["rewards/accuracies"][1:]


@pytest.mark.parametrize("supervised", [0, 0.7])
def test_simpo(learn, start, trainer_for, supervised):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    run = learn(PAIRS, {"trainer.type": "simpo", "trainer.sft_weight": supervised} | reference.pretrained(start))
    settings = {"loss_type": "simpo", "cpo_alpha": supervised, "beta": 2, "simpo_gamma": 0.5}
    assert_same(run, by_trainer(trainer_for(CPOTrainer, CPOConfig, **settings)))


def test_orpo(learn, start, trainer_for):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    run = learn(PAIRS, {"trainer.type": "orpo", "trainer.orpo_beta": 0.5} | reference.pretrained(start))
    trainer = trainer_for(ORPOTrainer, ORPOConfig, beta=0.5)

    def loss_of(rows):
        """TRL's odds ratio. Its other term learns the prompt too, and ours only the answer."""
        batch = trainer.data_collator([trainer.train_dataset[row] for row in rows])
        odds = trainer.odds_ratio_loss(*trainer.concatenated_forward(trainer.model, batch)[:2])[0]
        chosen = [answered(PAIRS[row]["prompt"], PAIRS[row]["chosen"]) for row in rows]
        return reference.loss_and_logits(trainer.model, chosen)[0] - odds.mean()

    assert_same(run, ten_steps(trainer.model, loss_of))


def test_kto(learn, start, trainer_for):
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen" if index % 3 else "rejected"], "label": index % 3 > 0}
        for index, pair in enumerate(PAIRS)
    ]
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.5}
    trainer = trainer_for(trl.KTOTrainer, trl.KTOConfig, rows, **weights)
    by_prompt = {tuple(answered(row["prompt"], "")["input_ids"][:-1]): row for row in rows}
    shuffled = [by_prompt[tuple(ids)] for ids in trainer.train_dataset["prompt_ids"]]
    changes = {"trainer.type": "kto", "output_features": [{"name": "completion"}]} | reference.pretrained(start)
    run = learn(shuffled, changes | {f"trainer.{key}": value for key, value in weights.items()})
    assert_same(run, by_trainer(trainer))
    assert max(trainer._metrics["train"]["kl"]) > 0.1


def test_label_smoothing_with_a_trained_head(learn, byte_model, tmp_path):
    """TRL's label smoothing differs from ours. A trained lm_head needs the second sweep over the logits."""
    reference.with_random_adapter(reference.load_base(byte_model), tmp_path, modules_to_save=["lm_head"])
    model, ratio = log_ratios(byte_model, tmp_path)

    def loss_of(rows):
        pairs = [PAIRS[row] for row in rows]
        d = 0.1 * torch.stack([ratio(p["prompt"], p["chosen"]) - ratio(p["prompt"], p["rejected"]) for p in pairs])
        return torch.nn.functional.binary_cross_entropy_with_logits(d, torch.full_like(d, 0.8))

    run = learn(PAIRS, {"trainer.type": "dpo", "trainer.dpo_label_smoothing": 0.2} | reference.pretrained(tmp_path))
    assert_same(run, ten_steps(model, loss_of))


def test_dpo_as_llama_factory_has_it(learn, byte_model, start):
    """The reference is the bare base, and every answer weighs the same in the supervised term."""
    base = reference.load_base(byte_model)
    model = PeftModel.from_pretrained(reference.load_base(byte_model), start, is_trainable=True)

    def loss_of_pair(prompt, chosen, rejected):
        good, bad = (sum_of(model, prompt, text) - sum_of(base, prompt, text).detach() for text in (chosen, rejected))
        supervised = reference.loss_and_logits(model, [answered(prompt, chosen)])[0]
        return 0.5 * supervised - torch.nn.functional.logsigmoid(0.1 * (good - bad))

    changes = {"type": "dpo", "reference": "base", "sft_weight": 0.5, "sft_average": "answer"}
    run = learn(PAIRS, {f"trainer.{key}": value for key, value in changes.items()} | reference.pretrained(start))
    assert_same(run, ten_steps(model, lambda rows: sum(loss_of_pair(**PAIRS[row]) for row in rows) / len(rows)))


def test_kto_never_compares_a_row_with_itself(learn, byte_model, start):
    """A step of one row takes the answer of the row before it in the data."""
    model, ratio = log_ratios(byte_model, start)
    order = iter(range(10))

    def loss_of(_):
        row = next(order)
        z = ratio(PAIRS[row]["prompt"], PAIRS[row - 1]["chosen"]).clamp(min=0).detach()
        return (0.1 * (z - ratio(PAIRS[row]["prompt"], PAIRS[row]["chosen"]))).sigmoid()

    rows = [{"prompt": pair["prompt"], "chosen": pair["chosen"], "label": i != 15} for i, pair in enumerate(PAIRS)]
    changes = {"trainer.type": "kto", "trainer.effective_batch_size": 1, "trainer.max_updates": 10}
    run = learn(rows, changes | reference.pretrained(start))
    assert_same(run, ten_steps(model, loss_of))
    tiny.assert_says(run.log, "19 good and 1 bad.*desirable_weight between 0.0526 and 0.0702")


def test_kto_on_pairs(learn, byte_model, start):
    model, ratio = log_ratios(byte_model, start)

    def loss_of(rows):
        pairs, sides = [PAIRS[row] for row in rows], ["chosen", "rejected"]
        mismatched = [ratio(pair["prompt"], pairs[i - 1][side]) for i, pair in enumerate(pairs) for side in sides]
        z = torch.stack(mismatched).mean().clamp(min=0).detach()
        good, bad = (torch.stack([ratio(pair["prompt"], pair[side]) for pair in pairs]) for side in sides)
        return torch.cat([z - good, bad - z]).mul(0.1).sigmoid().mean()

    assert_same(learn(PAIRS, {"trainer.type": "kto"} | reference.pretrained(start)), ten_steps(model, loss_of))


def classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, dtype=torch.float32, pad_token_id=0)


def test_reward_model(learn, byte_model, trainer_for, lines, finetune, rows_file, tmp_path):
    reference.with_random_adapter(classifier(byte_model), tmp_path / "start", task_type="SEQ_CLS")
    margins = [pair | {"margin": index % 3 * 0.7} for index, pair in enumerate(PAIRS)]
    run = learn(margins, {"trainer.type": "reward"} | reference.pretrained(tmp_path / "start"))
    model = PeftModel.from_pretrained(classifier(byte_model), tmp_path / "start", is_trainable=True)
    assert_same(run, by_trainer(trainer_for(trl.RewardTrainer, trl.RewardConfig, margins, model=model)))

    run = learn(PAIRS, {"trainer.type": "reward"})
    assert run.column("loss")[0] == pytest.approx(np.log(2))
    answers = rows_file([{"prompt": pair["prompt"], "chosen": pair["rejected"]} for pair in PAIRS])
    scores = lines("predict", "--model_path", run.directory, "--dataset", answers)
    assert [line["row"] for line in scores] == list(range(20))
    finetune("export", "--model_path", run.directory, "--format", "merged", "--output", tmp_path / "merged")
    merged, report = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    for loaded in (PeftModel.from_pretrained(classifier(byte_model), run.summary["adapter"]), merged):
        rows = [torch.tensor([answered(pair["prompt"], pair["rejected"])["input_ids"]]) for pair in PAIRS]
        tiny.assert_close([line["score"] for line in scores], [loaded(row).logits.item() for row in rows], 1e-4)


def test_a_merged_reward_model_does_not_pad_with_eos(learn, byte_model, lines, finetune, rows_file, tmp_path):
    base = shutil.copytree(byte_model, tmp_path / "base")
    for name, pad in [("config.json", {"pad_token_id": EOS}), ("tokenizer_config.json", {"pad_token": "</s>"})]:
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | pad))
    run = learn(PAIRS, {"trainer.type": "reward", "base_model": base})
    scores = [line["score"] for line in lines("predict", "-m", run.directory, "--dataset", rows_file(PAIRS))]
    finetune("export", "-m", run.directory, "--format", "merged", "--output", tmp_path / "merged")
    rows = [{"input_ids": answered(pair["prompt"], pair["chosen"])["input_ids"]} for pair in PAIRS]
    batch = AutoTokenizer.from_pretrained(tmp_path / "merged").pad(rows, return_tensors="pt", padding_side="right")
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    tiny.assert_close(scores, merged(**batch).logits[:, 0].detach(), 1e-4)
