"""Write keras_vectors.json from the real tf-keras, in an environment of its own.

pip install numpy "tensorflow-cpu==2.22.*" && pip install --no-deps "tf-keras==2.22.*"
python -m tests.compat.record_keras
"""

import json
from pathlib import Path

import tensorflow as tf
import tf_keras

from tests.compat.keras_cases import CASES, run, values


def record(kind, arguments, assigned):
    optimizer = getattr(tf_keras.optimizers.legacy, kind)(**arguments)
    config = optimizer.get_config()
    # Keras would put them in float32 variables, whose rounding could hide a small difference.
    for name, value in optimizer._hyper.items():
        optimizer._hyper[name] = tf.Variable(value, dtype=tf.float64)
    variables = [tf.Variable(value) for value in values(0)]
    run(optimizer, variables, assigned, tf.constant)
    return {
        "config": config,
        "slots": optimizer.get_slot_names(),
        "variables": [variable.numpy().tolist() for variable in variables],
        "weights": [weight.tolist() for weight in optimizer.get_weights()],
    }


if __name__ == "__main__":
    recorded = {"versions": {"tf-keras": tf_keras.__version__, "tensorflow": tf.__version__}}
    recorded |= {name: record(*case) for name, case in CASES.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items()]
    Path(__file__).with_name("keras_vectors.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
