"""Fine-tune MiniLM, held as NumPy arrays, to tell which Python package a docstring is from.

pip install ".[fine-tune]"
python examples/fine_tune.py            # downloads 90 MB; Ctrl-C saves and stops
python examples/fine_tune.py --resume   # ends with the weights of a run that never stopped
"""

import argparse
import ast
import json
import os
import signal
import sys
import sysconfig
from pathlib import Path

# Matrices this small gain little from BLAS's threads, and on a busy machine they lose a lot.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import autograd.numpy as np
from autograd import make_vjp
from autograd.extend import defvjp, primitive
from autograd.tracer import getval
from safetensors.numpy import load_file, save_file
from scipy.special import ndtr
from tokenizers import Tokenizer
from tqdm import tqdm

import optimcore as oc

PACKAGES = ("asyncio", "email", "logging", "unittest")
BATCH, LENGTH = 16, 24
HEAD_RATE, TOP_LAYER_SCALE, LAYER_DECAY = 1e-2, 0.02, 0.8
STEPS_PER_SAVE = 100

cross_entropy = oc.losses.value_and_grad(oc.losses.softmax_cross_entropy_with_integer_labels)


def load_model(name):
    """Return the configuration, tokenizer and tensors of a BERT, from a folder or the hub."""
    if not (folder := Path(name)).is_dir():
        from huggingface_hub import snapshot_download

        files = ["config.json", "tokenizer.json", "model.safetensors"]
        folder = Path(snapshot_download(name, allow_patterns=files))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    config = json.loads((folder / "config.json").read_text())
    return config, tokenizer, load_file(folder / "model.safetensors")


def load_data():
    """Return first lines of the standard library's docstrings, and the package of each."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    labels[text.splitlines()[0]] = label
    return list(labels), np.array(list(labels.values()))


def tokenize(tokenizer, texts):
    """Return the tokens, cut or padded to `LENGTH`, and a mask that is 0 for the padding."""
    tokens, mask = np.zeros((len(texts), LENGTH), int), np.zeros((len(texts), LENGTH), np.float32)
    for row, encoding in enumerate(tokenizer.encode_batch(texts)):
        count = min(sum(encoding.attention_mask), LENGTH)
        tokens[row, :count], mask[row, :count] = encoding.ids[:count], 1
    return tokens, mask


gelu = primitive(lambda x: x * ndtr(x))
defvjp(gelu, lambda _, x: lambda g: g * (ndtr(x) + x * np.exp(-x * x / 2) * (2 * np.pi) ** -0.5))


def encode(p, config, tokens, mask):
    """Return BERT's last layer, without dropout, averaged over each text's tokens."""
    batch, width, heads = len(tokens), config["hidden_size"], config["num_attention_heads"]

    def linear(name, x):
        return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]

    def norm(name, x):
        x = x - np.sum(x, axis=-1, keepdims=True) / width
        variance = np.sum(x * x, axis=-1, keepdims=True) / width
        x = x * (variance + config["layer_norm_eps"]) ** -0.5
        return x * p[f"{name}.LayerNorm.weight"] + p[f"{name}.LayerNorm.bias"]

    def attention(name, x):
        query, key, value = (
            linear(f"{name}.{part}", x).reshape(batch, LENGTH, heads, -1).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(2, 3) * (width / heads) ** -0.5
        scores = scores - 1e9 * (1 - mask[:, None, None])
        weights = np.exp(scores - np.max(getval(scores), axis=-1, keepdims=True))
        mixed = weights / np.sum(weights, axis=-1, keepdims=True) @ value
        return mixed.swapaxes(1, 2).reshape(-1, width)

    x = p["embeddings.word_embeddings.weight"][tokens]
    x = x + p["embeddings.position_embeddings.weight"][:LENGTH]
    x = norm("embeddings", x + p["embeddings.token_type_embeddings.weight"][0]).reshape(-1, width)
    for i in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{i}"
        mixed = linear(f"{layer}.attention.output.dense", attention(f"{layer}.attention.self", x))
        x = norm(f"{layer}.attention.output", x + mixed)
        hidden = gelu(linear(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden))
    shares = mask / np.sum(mask, axis=1, keepdims=True)
    return np.sum(x.reshape(batch, LENGTH, width) * shares[:, :, None], axis=1)


def predict(p, config, tokens, mask):
    return encode(p, config, tokens, mask) @ p["classifier.weight"].T + p["classifier.bias"]


def loss_and_grads(params, unfrozen, config, tokens, mask, labels):
    """Differentiate only the names that start with one of `unfrozen`. The others get `None`."""
    trained = {name: x for name, x in params.items() if name.startswith(unfrozen)}
    backward, logits = make_vjp(lambda p: predict(params | dict(p), config, tokens, mask))(trained)
    loss, by_logits = cross_entropy(logits, labels)
    return loss, dict.fromkeys(params) | backward(by_logits)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = "sentence-transformers/all-MiniLM-L6-v2"
    parser.add_argument("--model", default=default, help="a BERT on huggingface.co, or a folder")
    parser.add_argument("--steps", type=int, default=200, help="updates in the whole run")
    parser.add_argument("--checkpoint", type=Path, default=Path("fine_tune.safetensors"))
    parser.add_argument("--export", type=Path, default=Path("fine_tuned_model.safetensors"))
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    if args.export.resolve() == args.checkpoint.resolve():
        parser.error("--export would replace the checkpoint; give it another name")

    config, tokenizer, tensors = load_model(args.model)
    buffers = {name: x for name, x in tensors.items() if x.dtype.kind != "f"}
    params = {name: x for name, x in tensors.items() if name not in buffers}
    params["classifier.weight"] = np.zeros((len(PACKAGES), config["hidden_size"]), np.float32)
    params["classifier.bias"] = np.zeros(len(PACKAGES), np.float32)

    texts, labels = load_data()
    tokens, mask = tokenize(tokenizer, texts)
    test, train = np.split(np.random.default_rng(0).permutation(len(texts)), [len(texts) // 5])

    layers = [f"encoder.layer.{i}." for i in reversed(range(config["num_hidden_layers"]))]
    overrides = {"*.bias": {"weight_decay": 0.0}, "*.LayerNorm.*": {"weight_decay": 0.0}}
    for depth, layer in enumerate(layers):
        overrides[f"{layer}*"] = {"lr_scale": TOP_LAYER_SCALE * LAYER_DECAY**depth}
    opt = oc.AdamW(
        params,
        lr=oc.warmup_cosine_decay_schedule(0.0, HEAD_RATE, args.steps // 20, args.steps),
        weight_decay=0.01,
        clip_norm=1.0,
        overrides=overrides,
        buffers=buffers,
    )

    if args.resume:
        try:
            steps = oc.load(args.checkpoint, opt)["steps"]
        except (OSError, ValueError) as error:
            parser.error(f"cannot resume: {error}")
        if steps != args.steps:  # A schedule is code, so the file does not hold it.
            parser.error(f"this run began with --steps {steps}; resume it with the same")

    def save():
        oc.save(args.checkpoint, opt, extra={"steps": args.steps})

    # Ctrl-C is only noted, so that it cannot cut a save short.
    interrupts = []
    usual_handler = signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
    with tqdm(total=args.steps, initial=opt.steps, mininterval=0) as bar:
        while opt.steps < args.steps and not interrupts:
            # The batch and the unfrozen layers follow from `opt.steps`, so a resumed run has them.
            # Layers thaw from the top, over the first half of the run. The embeddings never do.
            thawed = layers[: 2 * len(layers) * opt.steps // args.steps]
            rows = np.random.default_rng(opt.steps).choice(train, BATCH, replace=False)
            batch = tokens[rows], mask[rows], labels[rows]
            loss, grads = loss_and_grads(params, ("classifier.", *thawed), config, *batch)
            opt.step(grads)
            rate = opt.rates["classifier.weight"]
            bar.set_postfix(loss=f"{loss:.3f}", lr=f"{rate:.1e}", layers=len(thawed), refresh=False)
            bar.update()
            if opt.steps % STEPS_PER_SAVE == 0 and opt.steps < args.steps:
                save()
    save()
    signal.signal(signal.SIGINT, usual_handler)
    if opt.steps < args.steps:
        print(f"Saved {args.checkpoint} after {opt.steps} steps; go on with --resume.")
        sys.exit(128 + signal.SIGINT)

    # Exporting needs only the file, so another program could do it.
    saved = oc.read(args.checkpoint)
    weights = {**saved.params, **saved.buffers}
    save_file(weights, args.export)

    guesses = predict(weights, config, tokens[test], mask[test]).argmax(axis=1)
    print(f"test accuracy: {np.mean(guesses == labels[test]):.1%} of {len(test)} docstrings")
    print(f"always guessing the largest package: {np.bincount(labels[test]).max() / len(test):.1%}")


if __name__ == "__main__":
    main()
