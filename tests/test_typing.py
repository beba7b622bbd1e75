"""Type checkers accept what the constructors accept, and refuse what they refuse."""

import dataclasses
import inspect
import re
import subprocess
import sys
import typing

import numpy as np

import optimcore as oc
from optimcore.compat import keras, neunet
from optimcore.compat.keras.base import KerasKeywords
from optimcore.optimizers.options import NAMES, Options
from tests.processes import CHECKOUT

BASES = (oc.Optimizer, oc.PerParameterOptimizer, keras.OptimizerV2)
CLASSES = {
    f"{prefix}.{name}": kind
    for prefix, module in {"oc": oc, "neunet": neunet, "keras": keras}.items()
    for name in module.__all__
    if name[0].isupper() and type(kind := getattr(module, name)) is type
    if issubclass(kind, oc.Optimizer) and kind not in BASES
}

# A comment names the error of its line, and no other line may have one.
SAMPLE = """
from typing import Any

import numpy as np
from typing_extensions import Unpack

import optimcore as oc
from optimcore.compat import keras, neunet

params = {"w": np.ones((2, 2))}
overrides = {"*.bias": {"weight_decay": 0}, "encoder.*": {"lr_scale": 0.1}}
options: oc.OptionKeywords = {"clip_norm": 1.0, "loss_scale": "dynamic"}
schedule = oc.warmup_cosine_decay_schedule(0.0, 1e-3, warmup_steps=100, decay_steps=1000)

opt = oc.AdamW(params, lr=schedule, weight_decay=lambda step: 0.1 if step < 500 else 0.01)
opt.lr = schedule
opt.clip_norm = 2.0
oc.AdamW(params, overrides=overrides, buffers={"mean": np.zeros(2)})
oc.AdamW(params, **options)
oc.SGD(params, overrides={lambda name, array: array.ndim < 2: {"weight_decay": 0}})
oc.Optimizer(params, oc.adam, {"learning_rate": schedule}, **options)
oc.Optimizer(params, oc.adam(0.1), clip_nrom=1.0)  # call-arg
oc.AdamW(params, clip_norm="1")  # arg-type
oc.AdamW(params, update_every=2.5)  # arg-type
oc.AdamW(params, weight_decay="0.1")  # arg-type
keras.Adam(clipnorm=1.0, global_clipnorm=None, decay=0.1, gradient_transformers=[])
keras.Adam(overrides=overrides)
keras.Adam(clip_norm=1.0)  # call-arg
keras.OptimizerV2("mine", clipnrom=1.0)  # call-arg

class Mine(oc.AdamW):
    def __init__(self, params: Any, **options: Unpack[oc.OptionKeywords]) -> None:
        super().__init__(params, lr=0.1, **options)

Mine(params, update_every=4)
Mine(params, update_evry=4)  # call-arg
"""


def test_the_keywords_are_the_options():
    keywords = typing.get_type_hints(oc.OptionKeywords)
    assert keywords.keys() == set(NAMES)
    for field in dataclasses.fields(Options):
        assert keywords[field.name] == field.type, field.name
    assert not oc.OptionKeywords.__required_keys__

    defaults = dataclasses.asdict(Options())
    for name in KerasKeywords.__annotations__:
        keras.Adam(**{name: defaults.get(name)})


def calls(name, kind):
    """Yield arguments for a class, as source, with the error that they are if it refuses them."""
    yield "update_every=1, fused=False", "call-arg"
    yield "clip_nrom=1.0", "call-arg"
    for ignored in ("foreach", "capturable", "differentiable"):
        yield f"{ignored}=False", "call-arg"
    for argument in inspect.signature(kind).parameters.values():
        is_number = type(argument.default) in (int, float) and argument.annotation is not int
        # Keras's arguments take so many forms that they are `Any`.
        if is_number and not name.startswith("keras."):
            yield f"{argument.name}=lambda step: {argument.default}", "arg-type"


def test_mypy_agrees_with_the_constructors(tmp_path):
    lines = SAMPLE.splitlines()
    names = {"oc": oc, "keras": keras, "neunet": neunet, "params": {"w": np.ones((2, 2))}}
    for name, kind in CLASSES.items():
        for arguments, error in calls(name, kind):
            call = f"{name}({'' if name.startswith('keras.') else 'params, '}{arguments})"
            try:
                eval(call, names)
            except (TypeError, ValueError):
                call += f"  # {error}"
            lines.append(call)
    assert "oc.SGD(params, momentum=lambda step: 0)" in lines
    assert "neunet.Adam(params, clip_nrom=1.0)  # call-arg" in lines
    (tmp_path / "sample.py").write_text("\n".join(lines))

    # In the checkout, mypy has the settings and so the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", tmp_path / "sample.py"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    errors = re.findall(r"sample\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE)
    found = {(lines[int(number) - 1], code) for number, code in errors}
    assert found == {(x, x.partition("  # ")[2]) for x in lines if "  # " in x}, done.stderr
