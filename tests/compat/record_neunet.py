"""Write neunet_vectors.json from neunet's own optimizers.

Get neunet/optim.py from github.com/AkiRusProd/numpy-nn-model. It imports nothing, and runs here on
stand-ins for its parameters. The present vectors are from the file of commit 1782fb1.

python -m tests.compat.record_neunet path/to/optim.py
"""

import json
import runpy
import sys
from pathlib import Path

from tests.compat.neunet_cases import model, run

if __name__ == "__main__":
    classes = {k: v for k, v in runpy.run_path(sys.argv[1]).items() if isinstance(v, type)}
    lines = [f'"{name}": {json.dumps(run(kind(model())))}' for name, kind in classes.items()]
    Path(__file__).with_name("neunet_vectors.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
