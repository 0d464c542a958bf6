"""Tests that a loss, metric, optimiser or scheduler with a conventional name is used or rejected, never ignored."""

import textwrap

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from model_runtime.errors import ModelError
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.torch_backend.outputs import compute_default_loss
from model_runtime.torch_backend.trainer import load_verified_model

BUILD = "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"
SMOOTHED = "nn.CrossEntropyLoss(label_smoothing=0.5)"


def make_class_source(members, forward="self.layer(x.flatten(1))"):
    return f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 10)
{textwrap.indent(members, "    ")}
    def forward(self, x):
        return {forward}
build = Net
"""


def assert_label_smoothing(model, digits, smoothing):
    samples = digits.select_rows(np.arange(20))
    output = model.evaluator.compute_outputs(model.initial_weights, samples.x.astype(np.float32))
    expected = F.cross_entropy(torch.from_numpy(output), torch.from_numpy(samples.y), label_smoothing=smoothing)
    assert model.evaluate(model.initial_weights, samples).loss == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    "definition",
    [
        f"criterion = {SMOOTHED}",
        f"LOSS = {SMOOTHED}",
        "def loss_fn(logits, y): return F.cross_entropy(logits, y, label_smoothing=0.5)",
        f"criterion = {SMOOTHED}\ndef train(output, target): criterion(output, target).backward()",
        f"criterion = {SMOOTHED}\ndef loss_fn(output, target): return criterion(output, target)",
        "class Loss(nn.CrossEntropyLoss): pass\ncriterion = Loss(label_smoothing=0.5)",
    ],
)
def test_loss_alias_is_used(definition, export, digits):
    assert_label_smoothing(export(BUILD + definition), digits, 0.5)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("metrics = ['accuracy']", "Instead of metrics: .*covey export"),
        ("def compute_metrics(output, target): pass", "Instead of compute_metrics"),
        ("def configure_optimizers(model): pass", r"Instead of configure_optimizers: set \[training\] optimiser"),
        ("OPTIMIZER = 'adam'", "Instead of OPTIMIZER"),
        ("adam = torch.optim.Adam(build().parameters())", r"Instead of adam: set \[training\] optimiser"),
        ("def get_lr_scheduler(optimizer): pass", r"Instead of get_lr_scheduler: set \[training\]"),
        ("def loss_fn(y_true, y_pred): pass", r"Instead of loss_fn: .*loss\(output, target\)"),
        ("def compute_loss(model, x, y): pass", "Instead of compute_loss"),
        ("criterion = nn.CrossEntropyLoss", "Instead of criterion"),
        (f"criterion = {SMOOTHED}\nloss_fn = F.nll_loss", "defines criterion, loss_fn, which"),
        (f"criterion = {SMOOTHED}\nloss = F.cross_entropy", "defines criterion, which"),
        (f"criterion = {SMOOTHED}\ndef loss(*pair): criterion = F.nll_loss; return criterion(*pair)", "criterion"),
    ],
)
def test_unused_global_is_rejected(definition, message, export):
    with pytest.raises(ModelError, match=message):
        export(BUILD + definition)


@pytest.mark.parametrize(
    ("members", "names"),
    [
        ("def configure_optimizers(self): pass", "Net.configure_optimizers"),
        ("def validation_step(self, batch, index): pass", "Net.validation_step"),
        ("def loss(self, output, target): pass", "Net.loss"),
        (
            f"    self.criterion = {SMOOTHED}\ndef training_step(self, batch): return self.criterion(*batch)",
            "Net.training_step, Net.criterion",
        ),
    ],
)
def test_unused_method_is_rejected(members, names, export):
    with pytest.raises(ModelError, match=f"defines {names}, which Covey would ignore"):
        export(make_class_source(members))


@pytest.mark.parametrize(
    ("source", "smoothing"),
    [
        (f"{BUILD}from sklearn import metrics\nfrom torch.optim import Optimizer, lr_scheduler", 0),
        (f"{BUILD}criterion = {SMOOTHED}\nloss = criterion", 0.5),
        (
            f"{BUILD}criterion = {SMOOTHED}\ndef helper(*pair): return criterion(*pair)\nloss = lambda *p: helper(*p)",
            0.5,
        ),
        ("metrics = ['a'] * 10\nbuild = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, len(metrics)))", 0),
        (f"{BUILD}if __name__ == '__main__':\n    optimizer = torch.optim.Adam(build().parameters())", 0),
        (make_class_source("    self.metrics = {}"), 0),
        (make_class_source("def metrics(self, x): return x.flatten(1)", "self.layer(self.metrics(x))"), 0),
        (make_class_source(f"@staticmethod\ndef loss(*pair): return {SMOOTHED}(*pair)") + "loss = Net.loss", 0.5),
    ],
)
def test_used_or_imported_name_is_accepted(source, smoothing, export, digits):
    assert_label_smoothing(export(source), digits, smoothing)


def test_torch_trainer_uses_loss_alias(export, digits, tmp_path):
    graph = GraphTrainer(export(f"{BUILD}criterion = {SMOOTHED}").train_graph)
    model = load_verified_model(tmp_path / "model.py", graph, digits)
    x, y = map(torch.from_numpy, model.sample_batch(5, seed=0))
    output, loss = model.compute_output_and_loss(x, y)
    assert loss == F.cross_entropy(output, y, label_smoothing=0.5)


def test_torch_trainer_follows_graph_exported_without_loss_alias(export, digits, tmp_path):
    graph = GraphTrainer(export(BUILD).train_graph)
    with (tmp_path / "model.py").open("a") as file:
        file.write(f"criterion = {SMOOTHED}")
    model = load_verified_model(tmp_path / "model.py", graph, digits)
    x, y = map(torch.from_numpy, model.sample_batch(5, seed=0))
    output, loss = model.compute_output_and_loss(x, y)
    assert loss == compute_default_loss(output, y)
