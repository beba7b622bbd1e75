"""The models whose parameters are stepped. Only the shapes matter, so the values are random."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]
Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: tuple[Shape, ...]
    target_ratio: float
    clip_norm: float | None = None

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def is_large(self) -> bool:
        """Whether the arrays outgrow the caches, so that memory bounds a step."""
        return self.elements > 10_000_000

    @property
    def is_huge(self) -> bool:
        """Whether a copy for every contestant takes gigabytes."""
        return self.elements > 100_000_000

    @property
    def least_bytes_moved(self) -> int:
        """AdamW reads four float32 arrays and writes three; clipping reads one of them twice."""
        return 4 * self.elements * (7 if self.clip_norm is None else 8)

    def weights(self) -> Arrays:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in self.shapes]

    def gradient_sets(self) -> list[Arrays]:
        """Gradients to cycle through: a backward pass gives other arrays at each step."""
        rng = np.random.default_rng(1)
        # Adam ignores a constant scale, so only unequal ones show whether a contestant clips.
        scales = (0.01, 0.03) if self.is_huge else (0.01, 0.03, 0.02)
        return [
            [scale * rng.standard_normal(shape, np.float32) for shape in self.shapes]
            for scale in scales
        ]


def linear(fan_in: int, fan_out: int) -> tuple[Shape, ...]:
    return (fan_in, fan_out), (fan_out,)


def mlp(*widths: int) -> tuple[Shape, ...]:
    return tuple(shape for pair in itertools.pairwise(widths) for shape in linear(*pair))


def gpt(layers: int, width: int, vocabulary: int, context: int) -> tuple[Shape, ...]:
    """GPT-2's tensors. The output layer is tied to the token embedding."""
    layer_norm = (width,), (width,)
    attention = linear(width, 3 * width) + linear(width, width)
    block = layer_norm + attention + layer_norm + mlp(width, 4 * width, width)
    return ((vocabulary, width), (context, width), *(block * layers), *layer_norm)


GPT_11M = gpt(layers=6, width=384, vocabulary=65, context=256)
GPT_124M = gpt(layers=12, width=768, vocabulary=50_257, context=1_024)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tiny", mlp(64, 10), target_ratio=5),
        Workload("mlp", mlp(784, 256, 128, 10), target_ratio=2),
        Workload("many", ((16, 16),) * 1_000, target_ratio=25),
        Workload("gpt-11m", GPT_11M, target_ratio=1.0),
        Workload("gpt-11m-clipped", GPT_11M, target_ratio=1.5, clip_norm=1.0),
        Workload("gpt-124m", GPT_124M, target_ratio=1.0),
        Workload("gpt-124m-clipped", GPT_124M, target_ratio=1.3, clip_norm=1.0),
    )
}
