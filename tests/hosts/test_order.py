"""A `state_dict` whose names rest on the order of a set is loaded only where that order holds."""

import os
import sys

from tests.processes import CHECKOUT, output_of

SCRIPT = """
import pathlib, pickle, sys, optimcore as oc
from tests.hosts.dezero_run import X, dezero
model, path = dezero.models.MLP((3, 3, 3)), pathlib.Path(sys.argv[1])
model(X)
optimizer = oc.Adam(model.params())
if not path.exists():
    path.write_bytes(pickle.dumps(optimizer.state_dict()))
try:
    optimizer.load_state_dict(pickle.loads(path.read_bytes()))
    print("loaded")
except ValueError as error:
    print(error)
"""


def test_a_state_dict_of_bare_params_is_refused_in_another_process(tmp_path):
    def says(seed):
        env = {**os.environ, "PYTHONHASHSEED": seed}
        return output_of(sys.executable, "-c", SCRIPT, tmp_path / "state", cwd=CHECKOUT, env=env)

    assert says("1").strip() == "loaded"
    assert "the model itself" in says("2")
