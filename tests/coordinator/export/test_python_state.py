"""Tests that Python-side state is rejected by name if a result depends on it, and accepted otherwise."""

import re
import textwrap

import pytest

from model_runtime.errors import ModelError

TEMPLATE = """
import collections, itertools, random, time, numpy as np
{module_level}
class Net(nn.Module):
    shared = 0
    def __init__(self):
        super().__init__()
        self.body, self.head, self.state = nn.Linear(64, 8), nn.Linear(8, 10), {initial}
    def forward(self, x):
        h = self.body(x.flatten(1) / 16)
{statements}
        return self.head(h)
build = Net
"""
CLOSURE = """
def make_counter():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick
tick = make_counter()
"""
ANNEALED_LOSS = """
def loss(output, target, calls=[0]):
    calls[0] += 1
    return F.cross_entropy(output, target, label_smoothing=0.1 * (calls[0] // 500 > 0))
"""


def make_source(initial, statements, module_level=""):
    return TEMPLATE.format(initial=initial, statements=textwrap.indent(statements, " " * 8), module_level=module_level)


@pytest.mark.parametrize(
    ("initial", "statements"),
    [
        ("0", "self.state += self.training\nh = h if self.state > 200 else h.detach()"),
        ("0", "self.state += 1\nif self.state % 1000 == 0: h = -h"),
        ("0", "self.state += 1\nif 300 < self.state < 400: h = -h"),
        ("0", "self.state += 1\nh = h * {500: 2}.get(self.state, 1)"),
        ("0", "self.state += 1\nh = h * 0.5 ** (self.state // 1000)"),
        ("0", "self.state += 1\nh = h * [1, 2][self.state // 1000]"),
        ("0", "self.state += 1\nif self.state == 700: self.shared = 1\nh = h + self.shared"),
        ("0", "self.state += 1\nh = h * 1.1 ** self.state"),
        ("500", "self.state -= 1\nif not self.state: h = -h"),
        ("1.0", "self.state *= 0.999\nh = h * max(1, 0.5 / self.state)"),
        ("False", "self.state ^= self.training\nh = -h if self.state else h"),
        ("torch.zeros(())", "self.state += 1\nif self.state > 200: h = -h"),
        ("np.zeros(1)", "self.state[0] += 1\nif self.state[0] > 200: h = -h"),
        ("collections.Counter()", "self.state['calls'] += 1\nif self.state['calls'] > 200: h = -h"),
        ("[]", "self.state.append(len(x))\nif len(self.state) > 200: h = -h"),
        ("{}", "self.state[len(self.state)] = 1\nif len(self.state) > 200: h = -h"),
        ("itertools.count()", "if next(self.state) == 200: h = -h"),
        ("torch.zeros(8)", "h = h + self.state\nself.state = h.detach().mean(0)"),
        ("None", "if self.state is None: self.state = h.detach().mean(0)\nh = h - self.state"),
    ],
)
def test_attribute_that_affects_results_is_rejected(initial, statements, export):
    with pytest.raises(ModelError, match=r"depends on Python state that changes between calls \(model\.state"):
        export(make_source(initial, statements))


@pytest.mark.parametrize(
    ("module_level", "statements", "name"),
    [
        ("STEP = 0", "global STEP\nSTEP += 1\nif STEP > 200: h = -h", "STEP"),
        ("", "Net.shared += 1\nif Net.shared > 200: h = -h", "Net.shared"),
        (CLOSURE, "if tick() > 200: h = -h", "count (in the closure of tick)"),
        (ANNEALED_LOSS, "pass", "loss.__defaults__[0][0]"),
        ("", "h = h * (time.perf_counter_ns() % 9973)", "in a library or a clock"),
    ],
)
def test_state_outside_the_module_is_rejected(module_level, statements, name, export):
    with pytest.raises(ModelError, match=rf"changes between calls \({re.escape(name)}\)"):
        export(make_source("None", statements, module_level))


@pytest.mark.parametrize(
    ("generator", "name"),
    [
        ("self.state", "model.state"),
        ("RANDOM", "RANDOM"),
        ("np.random.default_rng()", "a generator without a seed"),
        ("random.Random()", "a generator without a seed"),
    ],
)
def test_rare_branch_on_user_generator_is_rejected(generator, name, export):
    source = make_source(
        "np.random.default_rng(0)", f"if {generator}.random() < 1e-9: h = -h", "RANDOM = random.Random(0)"
    )
    with pytest.raises(ModelError, match=rf"NumPy's random numbers \({name}\)"):
        export(source)


@pytest.mark.parametrize(
    ("initial", "statements"),
    [
        ("0", "self.state += 1"),
        ("0", "self.state += 1\nassert self.state > 0\nif self.state % 100 == 0: print(f'call {self.state:d}')"),
        ("0.0", "self.state += time.perf_counter()"),
        ("itertools.count()", "next(self.state)"),
        ("[]", "self.state.append(h.detach())"),
        ("None", "self.state = h"),
        ("None", "if self.state is None: self.state = torch.arange(8.0)\nh = h + self.state"),
        ("None", "if self.state is None: self.state = torch.randn(8)\nh = F.dropout(h + self.state)"),
        ("None", "if self.state is None: self.state = np.random.permutation(8).tolist()\nh = h[:, self.state]"),
        ("None", "if self.state is None: self.state = nn.LayerNorm(8)\nh = self.state(h)"),
        ("{}", "h = h * self.state.setdefault(h.shape[1], torch.ones(8))"),
        ("None", "h = h * float(np.random.default_rng(0).random())"),
    ],
)
def test_state_that_affects_no_result_is_accepted(initial, statements, export):
    names = [tensor.name for tensor in export(make_source(initial, statements)).spec.trainable]
    assert names[:4] == ["body.weight", "body.bias", "head.weight", "head.bias"]


def test_configuration_classes_are_accepted(export):
    module_level = "import dataclasses\n@dataclasses.dataclass(frozen=True, slots=True)\nclass Config: scale: int = 2"
    assert export(make_source("Config()", "h = h * self.state.scale", module_level)).spec.data.class_count == 10
