"""Training steps in plain PyTorch, under the settings of the `learn` fixture."""

import numpy as np
import reference
import torch
from byte_model import answered
from peft import PeftModel


def ten_steps(model, loss_of):
    """The losses and the gradient norms. loss_of takes the indices of a step's rows."""
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, figures = torch.optim.Adam(parameters, 0.003), []
    for step in range(10):
        loss = loss_of(range(step % 5 * 4, step % 5 * 4 + 4))
        loss.backward()
        figures.append((loss.item(), torch.nn.utils.clip_grad_norm_(parameters, 0.5).item()))
        optimizer.step()
        optimizer.zero_grad()
    return figures


def assert_same(run, figures):
    ours = list(zip(run.column("loss"), run.column("grad_norm"), strict=True))
    np.testing.assert_allclose(ours, figures, rtol=1e-3, equal_nan=False)


def sum_of(model, prompt, answer):
    row = answered(prompt, answer)
    return -reference.loss_and_logits(model, [row])[0] * sum(label != -100 for label in row["labels"])


def log_ratios(byte_model, adapter):
    """Returns the model, and a function for an answer's log-ratio to the model's initial state."""
    model, first = (
        PeftModel.from_pretrained(reference.load_base(byte_model), adapter, is_trainable=True) for _ in range(2)
    )
    return model, lambda prompt, answer: sum_of(model, prompt, answer) - sum_of(first, prompt, answer).detach()
