"""Write keras_vectors.json from the real tf-keras, in an environment of its own.

pip install numpy "tensorflow-cpu==2.22.*" && pip install --no-deps "tf-keras==2.22.*"
python -m tests.compat.record_keras
"""

import json
from pathlib import Path
from types import SimpleNamespace

import tensorflow as tf
import tf_keras

from tests.compat import keras_sparse_cases as sparse
from tests.compat.keras_cases import CASES, run, values
from tests.compat.keras_hook_cases import cases, train

OPS = SimpleNamespace(
    abs=tf.abs,
    read=tf.convert_to_tensor,
    cast=tf.cast,
    assign=lambda var, x: var.assign(x),
    key=lambda var: (var.device, var.dtype.base_dtype),
    variable=lambda x, constraint: tf.Variable(x, constraint=constraint),
    tensor=tf.constant,
    rows=lambda indices, values: tf.IndexedSlices(tf.identity(values), tf.identity(indices)),
    gather=tf.gather,
)


def in_float64(optimizer):
    """Keras would keep hyperparameters in float32, whose rounding could hide a small difference."""
    for name, value in optimizer._hyper.items():
        optimizer._hyper[name] = tf.Variable(value, dtype=tf.float64)
    return optimizer


def outcome(optimizer, variables):
    return {
        "variables": [variable.numpy().tolist() for variable in variables],
        "weights": [weight.tolist() for weight in optimizer.get_weights()],
    }


def record(kind, arguments, assigned):
    optimizer = getattr(tf_keras.optimizers.legacy, kind)(**arguments)
    config = optimizer.get_config()
    variables = [tf.Variable(value) for value in values(0)]
    run(in_float64(optimizer), variables, assigned, tf.constant)
    return {"config": config, "slots": optimizer.get_slot_names(), **outcome(optimizer, variables)}


def record_sparse(name, optimizer):
    variables = [tf.Variable(value) for value in sparse.start()]
    sparse.train(in_float64(optimizer), variables, OPS.rows, name, tensor=tf.constant)
    return outcome(optimizer, variables)


if __name__ == "__main__":
    recorded = {"versions": {"tf-keras": tf_keras.__version__, "tensorflow": tf.__version__}}
    recorded |= {name: record(*case) for name, case in CASES.items()}
    for name, make in cases(tf_keras.optimizers.legacy, OPS).items():
        optimizer = in_float64(make())
        recorded[f"hooks/{name}"] = outcome(optimizer, train(name, optimizer, OPS))
    legacy = tf_keras.optimizers.legacy
    for name, (kind, arguments) in sparse.PLAIN.items():
        recorded[f"sparse/{name}"] = record_sparse(name, getattr(legacy, kind)(**arguments))
    for name, make in sparse.subclasses(legacy, OPS).items():
        recorded[f"sparse/{name}"] = record_sparse(name, make())
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items()]
    Path(__file__).with_name("keras_vectors.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
