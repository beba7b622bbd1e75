"""Train a plain-NumPy MLP on scikit-learn's handwritten digits, with a few optimizers.

The model and its backward pass are written by hand. optimcore gives the loss with its gradient, and
updates the nested arrays in place. Run with `make demo`; the curves are saved to digits.png.
"""

import itertools
import statistics
import time
from dataclasses import dataclass, field

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optimcore as oc

WIDTHS = (64, 256, 128, 10)
EPOCHS = 20
BATCHES_PER_EPOCH = 45
STEPS = EPOCHS * BATCHES_PER_EPOCH

cross_entropy_and_grad = oc.losses.value_and_grad(
    oc.losses.softmax_cross_entropy_with_integer_labels
)


def load_split():
    """Return the images and labels to train on, and those that are held out."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=0.2, stratify=labels, random_state=0
    )
    return (train_images, train_labels), (test_images, test_labels)


def init_layers(rng):
    return [
        {
            "w": rng.normal(0, np.sqrt(2 / fan_in), (fan_in, fan_out)).astype(np.float32),
            "b": np.zeros(fan_out, np.float32),
        }
        for fan_in, fan_out in itertools.pairwise(WIDTHS)
    ]


def forward(layers, images):
    """Return the input of each layer, and the logits."""
    inputs = [images]
    for layer in layers[:-1]:
        inputs.append(np.maximum(inputs[-1] @ layer["w"] + layer["b"], 0))
    return inputs, inputs[-1] @ layers[-1]["w"] + layers[-1]["b"]


def loss_and_grads(layers, images, labels):
    """Return the mean cross-entropy, and its gradients in the same nesting as `layers`."""
    inputs, logits = forward(layers, images)
    loss, delta = cross_entropy_and_grad(logits, labels)
    grads = []
    for layer, x in zip(reversed(layers), reversed(inputs), strict=True):
        grads.insert(0, {"w": x.T @ delta, "b": delta.sum(axis=0)})
        delta = (delta @ layer["w"].T) * (x > 0)
    return loss, grads


def accuracy(layers, images, labels):
    _, logits = forward(layers, images)
    return np.mean(logits.argmax(axis=1) == labels)


class TextbookAdam:
    """The loop that one writes without an optimizer library, to compare the time with."""

    def __init__(self, layers, lr, b1=0.9, b2=0.999, eps=1e-8):
        self.params = oc.tree.leaves(layers)
        self.m = [np.zeros_like(p) for p in self.params]
        self.v = [np.zeros_like(p) for p in self.params]
        self.lr, self.b1, self.b2, self.eps, self.t = lr, b1, b2, eps, 0

    def step(self, grads):
        self.t += 1
        for i, g in enumerate(oc.tree.leaves(grads)):
            self.m[i] = self.b1 * self.m[i] + (1 - self.b1) * g
            self.v[i] = self.b2 * self.v[i] + (1 - self.b2) * g * g
            m_hat = self.m[i] / (1 - self.b1**self.t)
            v_hat = self.v[i] / (1 - self.b2**self.t)
            self.params[i] -= self.lr * m_hat / (np.sqrt(v_hat) + self.eps)


OPTIMIZERS = {
    "textbook Adam": lambda layers: TextbookAdam(layers, lr=1e-3),
    "Adam": lambda layers: oc.Adam(layers, lr=1e-3),
    "SGD, momentum": lambda layers: oc.SGD(layers, lr=0.03, momentum=0.9),
    # Any rule runs fused, whether or not it has a class.
    "Lion": lambda layers: oc.Optimizer(layers, oc.lion, {"learning_rate": 2e-4}),
    "AdamW, cosine": lambda layers: oc.AdamW(
        layers, lr=oc.cosine_decay_schedule(3e-3, STEPS), weight_decay=0.05, clip_norm=1.0
    ),
}
# Named beforehand: picking the best run by its test accuracy would flatter the figure.
FINAL = "AdamW, cosine"


@dataclass
class Run:
    optimizer: object
    losses: list = field(default_factory=list)
    accuracies: list = field(default_factory=list)
    step_seconds: list = field(default_factory=list)


def train(name, train_set, test_set):
    rng = np.random.default_rng(0)  # Every run gets the same weights and the same batches.
    layers = init_layers(rng)
    optimizer = OPTIMIZERS[name](layers)
    run = Run(optimizer)
    images, labels = train_set

    print(f"{name:<14}", end=" ")
    for _ in range(EPOCHS):
        losses = []
        for batch in np.array_split(rng.permutation(len(labels)), BATCHES_PER_EPOCH):
            loss, grads = loss_and_grads(layers, images[batch], labels[batch])
            start = time.perf_counter()
            optimizer.step(grads)
            run.step_seconds.append(time.perf_counter() - start)
            losses.append(loss)
        run.losses.append(np.mean(losses))
        run.accuracies.append(accuracy(layers, *test_set))
        print(".", end="", flush=True)
    print(f"  loss {run.losses[-1]:.4f}  held-out {run.accuracies[-1]:.1%}")
    return run


def print_time_saved(textbook, fused):
    before = statistics.median(textbook.step_seconds)
    after = statistics.median(fused.step_seconds)
    print(f"An Adam step: textbook loop {before * 1e6:.0f} us, optimcore {after * 1e6:.0f} us")
    print(
        f"Time saved: {1 - after / before:.0%} of each step, {(before - after) * STEPS:.2f} s in "
        f"{STEPS} steps. The first step, which compiles, took {fused.step_seconds[0]:.2f} s."
    )


def save_curves(runs, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = range(1, EPOCHS + 1)
    for name, run in runs.items():
        # The two Adams follow one curve, so the textbook one is dashed, on top.
        style = {"ls": "--", "color": "black", "zorder": 3} if name == "textbook Adam" else {}
        left.semilogy(epochs, run.losses, label=name, **style)
        right.plot(epochs, 100 * np.array(run.accuracies), **style)
    left.set(xlabel="epoch", xticks=epochs[1::2], ylabel="training loss")
    right.set(xlabel="epoch", xticks=epochs[1::2], ylabel="held-out accuracy (%)")
    left.legend()
    figure.savefig(path, dpi=120)


def main():
    train_set, test_set = load_split()
    print(
        f"Training a {'-'.join(map(str, WIDTHS))} MLP for {EPOCHS} epochs on "
        f"{len(train_set[1])} digits, with {len(test_set[1])} held out\n"
    )
    runs = {name: train(name, train_set, test_set) for name in OPTIMIZERS}

    print(f"\nHow {FINAL!r} ran:\n{runs[FINAL].optimizer.explain()}\n")
    print_time_saved(runs["textbook Adam"], runs["Adam"])
    save_curves(runs, "digits.png")
    print("Saved the curves to digits.png\n")
    print(f"test accuracy: {runs[FINAL].accuracies[-1]:.1%}")


if __name__ == "__main__":
    main()
