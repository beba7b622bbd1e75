"""The examples run, draw their pictures, and resume."""

import json
import math
import re
import signal
import subprocess
import sys
from collections import Counter
from pydoc_data.topics import topics

import numpy as np
from safetensors.numpy import load_file, save_file

import optimcore as oc
from tests.processes import CHECKOUT, output_of


def test_digits(tmp_path):
    # As an error, the warning of a fall back to eager code would end the run.
    output = output_of(
        sys.executable,
        "-W",
        "error::UserWarning",
        "-W",
        "error::RuntimeWarning",
        CHECKOUT / "examples/digits.py",
        cwd=tmp_path,
    )

    accuracy = re.fullmatch(r"test accuracy: (\d+\.\d)%", output.splitlines()[-1])
    assert accuracy, output
    assert float(accuracy[1]) >= 96
    assert "Time saved" in output
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_paths_and_schedules(tmp_path):
    script = CHECKOUT / "examples/paths_and_schedules.py"
    warnings = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
    output = output_of(sys.executable, *warnings, script, cwd=tmp_path)

    losses = [float(loss) for loss in re.findall(r"-> (\S+)", output)]
    assert len(losses) == 5, output
    assert all(loss < 0.5 for loss in losses), output
    assert (tmp_path / "paths_and_schedules.png").read_bytes().startswith(b"\x89PNG")


def test_fit_model(tmp_path):
    warnings = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
    output = output_of(sys.executable, *warnings, CHECKOUT / "examples/fit_model.py", cwd=tmp_path)

    rough, fine = map(float, re.findall(r"loss (\S+)", output))
    assert fine < min(rough, 0.91), output
    assert "CONVERGENCE" in output
    assert "WRONG" not in output
    assert (tmp_path / "fit_model.png").read_bytes().startswith(b"\x89PNG")


def test_word_vectors(tmp_path):
    warnings = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
    related = {
        "lock": {"acquire", "acquired", "locked", "unlocked", "release"},
        "month": {"day", "days", "week", "weekday", "year"},
        "true": {"false", "otherwise"},
    }
    script = CHECKOUT / "examples/word_vectors.py"
    output = output_of(sys.executable, *warnings, script, "--steps=1000", *related, cwd=tmp_path)

    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", output).groups())
    assert last < 0.75 * first, output
    neighbours = dict(re.findall(r"^ +(\w+): (.*)", output, re.MULTILINE))
    assert all(words & set(neighbours[word].split()) for word, words in related.items()), output


def char_gpt(*arguments):
    warnings = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
    return [sys.executable, *warnings, CHECKOUT / "examples/char_gpt.py", *arguments]


def interrupted(command, cwd, at):
    """Send SIGINT once `at` shows in the progress bar, and return what the process printed."""
    # The rest of the bar does not fit in so small a pipe, so the run cannot end before the signal.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096, "bufsize": 0}
    with subprocess.Popen(command, cwd=cwd, **pipes) as process:
        try:
            bar = b""
            while at not in bar and (byte := process.stderr.read(1)):
                bar += byte
            process.send_signal(signal.SIGINT)
            output, rest = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130, (bar + rest).decode()
    return output.decode()


def test_char_gpt_resumes_bit_for_bit_after_ctrl_c(tmp_path):
    whole = output_of(*char_gpt("--steps=60", "--checkpoint=whole"), cwd=tmp_path)
    # No model that ignores the context gets below the entropy of the characters.
    counts = Counter("".join(topics.values()))
    entropy = -sum(n * math.log(n / counts.total()) for n in counts.values()) / counts.total()
    assert float(re.match(r"training loss: (\S+)", whole)[1]) < entropy
    assert len(whole.partition("\n\n")[2]) > 300

    command = char_gpt("--steps=60", "--checkpoint=parts")
    stopped = interrupted(command, tmp_path, at=b" 5/60")
    assert 10 <= int(re.search(r"after (\d+) batches", stopped)[1]) < 120

    other = subprocess.run(
        [*command, "--resume", "--steps=61"], cwd=tmp_path, capture_output=True, text=True
    )
    assert other.returncode == 2
    assert "began with --steps 60" in other.stderr

    resumed = subprocess.run([*command, "--resume"], cwd=tmp_path, capture_output=True, text=True)
    assert resumed.stdout == whole, resumed.stderr
    assert " 1/60" not in resumed.stderr  # Starting again would reach the same weights too.
    expected, found = load_file(tmp_path / "whole"), load_file(tmp_path / "parts")
    assert found.keys() == expected.keys()
    assert any(name.startswith("params/") for name in expected)
    assert [name for name in expected if found[name].tobytes() != expected[name].tobytes()] == []


def write_tiny_bert(folder, width=16):
    """Write a random model with MiniLM's files and names, and return its tensors."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    common = Counter(re.findall(r"\w+", "".join(topics.values()))).most_common(1999)
    vocabulary = {"[UNK]": 0} | {word: i for i, (word, _) in enumerate(common, 1)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"hidden_size": width, "num_attention_heads": 2, "num_hidden_layers": 2}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-12}))

    rng = np.random.default_rng(0)
    tensors = {"embeddings.position_ids": np.arange(32)[None]}
    for name, rows in {"word": 2000, "position": 32, "token_type": 2}.items():
        table = rng.standard_normal((rows, width), np.float32)
        tensors[f"embeddings.{name}_embeddings.weight"] = table * (1 if name == "word" else 0.1)
    linears = [f"attention.self.{name}" for name in ("query", "key", "value")]
    linears += ["attention.output.dense", "intermediate.dense", "output.dense"]
    layers = ["encoder.layer.0", "encoder.layer.1"]
    for name in ["pooler.dense", *(f"{layer}.{x}" for layer in layers for x in linears)]:
        tensors[f"{name}.weight"] = 0.1 * rng.standard_normal((width, width), np.float32)
        tensors[f"{name}.bias"] = np.zeros(width, np.float32)
    norms = [f"{layer}.{x}" for layer in layers for x in ("attention.output", "output")]
    for name in ["embeddings", *norms]:
        tensors[f"{name}.LayerNorm.weight"] = np.ones(width, np.float32)
        tensors[f"{name}.LayerNorm.bias"] = np.zeros(width, np.float32)
    save_file(tensors, folder / "model.safetensors")
    return tensors


def fine_tune(run):
    warnings = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
    arguments = ["--model=.", "--steps=100", f"--checkpoint={run}", f"--export={run}.weights"]
    return [sys.executable, *warnings, CHECKOUT / "examples/fine_tune.py", *arguments]


def test_fine_tune_unfreezes_exports_and_resumes_bit_for_bit(tmp_path):
    pretrained = write_tiny_bert(tmp_path)
    whole = output_of(*fine_tune("whole"), cwd=tmp_path)
    accuracy, guessing = map(float, re.findall(r"([\d.]+)%", whole))
    assert accuracy > guessing

    exported = load_file(tmp_path / "whole.weights")
    assert exported.keys() == {*pretrained, "classifier.weight", "classifier.bias"}
    changed = {name for name, x in pretrained.items() if not np.array_equal(x, exported[name])}
    assert changed == {name for name in pretrained if name.startswith("encoder.")}

    # The top layer thaws at step 25, and the other at 50.
    interrupted(fine_tune("parts"), tmp_path, at=b" 27/100")
    assert 27 <= oc.read(tmp_path / "parts").steps < 100
    assert not (tmp_path / "parts.weights").exists()

    command = [*fine_tune("parts"), "--resume"]
    resumed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert resumed.stdout == whole, resumed.stderr
    assert " 1/100" not in resumed.stderr  # Starting again would reach the same weights too.
    for suffix in ("", ".weights"):
        expected, found = (load_file(tmp_path / (run + suffix)) for run in ("whole", "parts"))
        assert found.keys() == expected.keys()
        assert [
            name for name in expected if found[name].tobytes() != expected[name].tobytes()
        ] == []
