"""A function averaged over noise, and the score-function estimate of its gradient."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from optimcore import tree
from optimcore.arrays import namespace, pytrees, validation
from optimcore.arrays.autodiff import is_tracked, untracked
from optimcore.arrays.memory import numpy_dtype
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype
from optimcore.arrays.randomness import check_key, split_key
from optimcore.arrays.wording import brief
from optimcore.perturbations.noise import Gumbel, Noise
from optimcore.tree import Tree
from optimcore.tree.averages import times
from optimcore.utilities import user_functions
from optimcore.utilities.user_functions import float_arrays, shaped_like

_GUMBEL = Gumbel()


def make_perturbed_fun(
    fun: Callable[[Tree], Tree],
    num_samples: int = 1000,
    sigma: Scalar = 0.1,
    noise: Noise = _GUMBEL,
    use_baseline: bool = True,
) -> "PerturbedFunction":
    """Return `f`, where `f(key, x)` estimates `E[fun(x + sigma * z)]` over noise `z`.

    That mean is smooth even where `fun` jumps. `f.grad(key, x)` estimates its gradient from the
    same draws, and needs no derivative of `fun`. `jax.grad` and PyTorch's `backward` give the same.

    Args:
        fun: Takes a tree of arrays and returns one. It is called once for each sample.
        num_samples: How many draws are averaged.
        sigma: The scale of the noise.
        noise: `Gumbel()`, `Normal()`, or an object with their three methods.
        use_baseline: Whether the gradient subtracts `fun(x)` from each value. That keeps its mean,
            and usually lowers its variance.
    """
    user_functions.require_callable("fun", fun)
    if isinstance(noise, type) or not callable(getattr(noise, "sample", None)):
        raise TypeError(
            "noise must be an object with a method sample(key, sample_shape, dtype), "
            f"such as Gumbel() or Normal(), not {brief(noise)}"
        )
    return PerturbedFunction(
        fun,
        validation.whole("num_samples", num_samples, 1),
        validation.real("sigma", sigma, "a finite number above 0", lambda x: 0 < x < math.inf),
        noise,
        use_baseline,
    )


@dataclass(frozen=True, eq=False)
class PerturbedFunction:
    """What `make_perturbed_fun` returns. It holds few samples in memory at a time."""

    fun: Callable[[Tree], Tree]
    num_samples: int
    sigma: Scalar
    noise: Noise
    use_baseline: bool

    def __call__(self, key: int, x: Tree) -> Tree:
        """Return the mean of `fun(x + sigma * z)` over the draws `z` of an integer `key`."""
        x = float_arrays("x", x)
        if any(is_tracked(each) for each in (self.sigma, *tree.leaves(x))):
            return self._mean(self._differentiable_term(x), key, x)
        return self._mean(lambda z: self._evaluate(self._shifted(x, z), x), key, x)

    def grad(self, key: int, x: Tree, cotangent: Tree = None) -> Tree:
        """Return the mean of `-(fun(x + sigma * z) - baseline) * grad_log_prob(z) / sigma`.

        Args:
            key: An integer. It gives the draws that `self(key, x)` uses.
            x: Where the gradient is taken.
            cotangent: A tree like the output, such as the gradient of a loss with respect to it.

        Returns:
            For one number as output, or with `cotangent`, a tree like `x`: the gradient of the
            output, or of its inner product with `cotangent`. Otherwise the Jacobian, which has a
            tree like `x` for each leaf of the output, with that leaf's axes first.
        """
        score = self._noise_method("grad_log_prob", "the derivative of its log_prob")
        x = float_arrays("x", x)
        baseline = self._baseline(x)

        def term(z: Tree) -> Tree:
            output = self._evaluate(self._shifted(x, z), x)
            if baseline is not None:
                output = tree.sub(output, shaped_like(_OUTPUT, baseline, output))
            if cotangent is not None:
                weights = shaped_like("cotangent, like the output,", cotangent, output)
                output = tree.vdot(weights, output)
            scores = shaped_like("the result of noise.grad_log_prob", tree.map(score, z), z)
            return tree.map(lambda y: _outer(-y / self.sigma, scores), output)

        mean = self._mean(term, key, x)
        blocks, structure = pytrees.flatten(mean)
        likes = itertools.cycle(tree.leaves(x))
        return structure.unflatten(astype(block, next(likes).dtype) for block in blocks)

    def _differentiable_term(self, x: Tree) -> Callable[[Tree], Tree]:
        """Return a term whose derivatives are the score function's, rather than those of `fun`."""
        log_prob = self._noise_method("log_prob", "the logarithm of its density")
        baseline = self._baseline(tree.map(untracked, x))

        def term(z: Tree) -> Tree:
            point = tree.map(untracked, self._shifted(x, z))
            tracked_z = tree.map(lambda moved, start: (moved - start) / self.sigma, point, x)
            log_density = tree.sum(tree.map(log_prob, tracked_z))
            log_density -= tree.size(x) * array_namespace(x).log(self.sigma)
            # It equals 1, but varies with `x` as the density of the fixed point does.
            ratio = array_namespace(x).exp(log_density - untracked(log_density))
            output = tree.map(lambda y: times(ratio, y), self._evaluate(point, x))
            if baseline is None:
                return output
            return tree.map(lambda y, b: y + times(1 - ratio, b), output, baseline)

        return term

    def _mean(self, term: Callable[[Tree], Tree], key: int, x: Tree) -> Tree:
        wide = tree.map(namespace.at_least_float32, x)

        def sample(sample_key: int, like: Array) -> Array:
            dtype = numpy_dtype(namespace.dtype_name(like.dtype))
            drawn = self.noise.sample(sample_key, tuple(like.shape), dtype)
            return shaped_like("the result of noise.sample", drawn, like)

        # By halves, since a running sum of many float32 terms drifts.
        def total(keys: Sequence[int]) -> Tree:
            if len(keys) == 1:
                return term(tree.map(sample, tree.split_key_like(keys[0], wide), wide))
            first, second = total(keys[: len(keys) // 2]), total(keys[len(keys) // 2 :])
            return tree.add(first, shaped_like(_OUTPUT, second, first))

        summed = total(split_key(check_key("key", key), self.num_samples))
        return tree.map(lambda leaf: leaf / self.num_samples, summed)

    def _shifted(self, x: Tree, z: Tree) -> Tree:
        return tree.map(lambda start, step: start + times(self.sigma, step), x, z)

    def _baseline(self, x: Tree) -> Tree:
        return self._evaluate(x, x) if self.use_baseline else None

    def _evaluate(self, point: Tree, x: Tree) -> Tree:
        """Return `fun(point)`, called in the dtypes of `x`, as new arrays of float32 or wider."""
        fallback = tree.leaves(x)[0]

        def widened(y: Array) -> Array:
            like = namespace.at_least_float32(y if user_functions.is_float(y) else fallback)
            return user_functions.beside("the result of fun", y, like)

        output = self.fun(tree.cast_like(point, x))
        if not tree.leaves(output):
            raise TypeError(f"fun must return an array or a tree of arrays, not {brief(output)}")
        return tree.map(widened, output)

    def _noise_method(self, name: str, meaning: str) -> Callable[[Array], Array]:
        if not callable(getattr(self.noise, name, None)):
            raise TypeError(
                f"this gradient needs noise.{name}, which {type(self.noise).__name__} lacks; "
                f"add a method {name}(inputs) that returns {meaning}, shaped like inputs"
            )
        return getattr(self.noise, name)  # type: ignore[no-any-return]


_OUTPUT = "each result of fun, like the others,"


def _outer(weights: Array, scores: Tree) -> Tree:
    xp = array_namespace(weights)

    def product(score: Array) -> Array:
        factors = xp.reshape(weights, (*weights.shape, *[1] * score.ndim))
        return times(factors, xp.broadcast_to(score, (*weights.shape, *score.shape)))

    return tree.map(product, scores)
