"""Kullback-Leibler divergences, from targets to predictions that are given as logarithms."""

import math

from optimcore.arrays.autodiff import untracked
from optimcore.arrays.namespace import Array
from optimcore.losses import checks, stable
from optimcore.losses.checks import Axis
from optimcore.losses.gradients import with_gradient
from optimcore.losses.namespace import namespace_of


def _prepared(
    log_predictions: Array, name: str, targets: Array, axis: Axis, where: Array | None
) -> tuple[Array, Array, tuple[int, ...], Array | None]:
    log_predictions = checks.floating("log_predictions", log_predictions, targets, where)
    over = checks.axes(axis, log_predictions)
    where = checks.mask("where", where, log_predictions)
    targets = checks.targets(name, targets, log_predictions, over)
    return stable.masked(log_predictions, where, -math.inf), targets, over, where


def _log_ratios(log_predictions: Array, targets: Array, log_targets: Array) -> Array:
    return log_predictions - stable.masked(log_targets, targets != 0)


def _divergence(logs: Array, targets: Array, log_targets: Array, over: tuple[int, ...]) -> Array:
    xp = namespace_of(logs)
    sums = xp.sum(stable.weighted(targets, -_log_ratios(logs, targets, log_targets)), axis=over)
    # Rounding takes like distributions just below 0. Further below, one of them does not sum to 1.
    rounding = xp.sum(targets * (64 * float(xp.finfo(logs.dtype).eps)), axis=over)
    return sums - untracked(stable.masked(sums, (sums < 0) & (sums > -rounding)))


def _probabilities(targets: Array, where: Array | None) -> Array:
    return checks.within("targets", stable.masked(targets, where), 0, math.inf)


@with_gradient
def kl_divergence(
    log_predictions: Array, targets: Array, axis: Axis = -1, where: Array | None = None
) -> Array:
    """Return `sum(targets * (log(targets) - log_predictions))`; a target of 0 adds nothing.

    Args:
        log_predictions: Log-probabilities, along `axis`.
        targets: Probabilities of the same shape, or one vector for all.
        axis: The axis or axes of a distribution, or `None` for all.
        where: Which elements count; it broadcasts to `log_predictions`.
    """
    logs, targets, over, where = _prepared(log_predictions, "targets", targets, axis, where)
    targets = _probabilities(targets, where)
    return _divergence(logs, targets, stable.log(targets), over), lambda: -targets


@with_gradient
def kl_divergence_with_log_targets(
    log_predictions: Array, log_targets: Array, axis: Axis = -1, where: Array | None = None
) -> Array:
    """Return `sum(exp(log_targets) * (log_targets - log_predictions))`.

    It is `kl_divergence` with the targets as log-probabilities too; -inf adds nothing.
    """
    logs, log_targets, over, where = _prepared(
        log_predictions, "log_targets", log_targets, axis, where
    )
    log_targets = stable.masked(log_targets, where, -math.inf)
    checks.require("log_targets", log_targets, log_targets < math.inf, "finite or -inf")
    targets = namespace_of(logs).exp(log_targets)
    return _divergence(logs, targets, log_targets, over), lambda: -targets


@with_gradient
def generalized_kl_divergence(
    log_predictions: Array, targets: Array, axis: Axis = -1, where: Array | None = None
) -> Array:
    """Return `kl_divergence` plus `sum(exp(log_predictions) - targets)`.

    It is never negative, even where neither side sums to 1. The arguments are `kl_divergence`'s.
    """
    logs, targets, over, where = _prepared(log_predictions, "targets", targets, axis, where)
    targets = _probabilities(targets, where)
    xp = namespace_of(logs)
    ratios = _log_ratios(logs, targets, stable.log(targets))
    # A term is `target * (exp(r) - 1 - r)` for the log-ratio `r`, and cancels twice as `r` nears 0.
    is_near = (targets != 0) & (xp.abs(ratios) < 1)
    r = stable.masked(ratios, is_near)
    excess = xp.where(is_near, targets * xp.expm1(r), xp.exp(logs) - targets)
    series = targets * r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r / 120)))
    is_tiny = is_near & (xp.abs(r) < 2 * float(xp.finfo(logs.dtype).eps) ** 0.2)
    terms = xp.where(is_tiny, series, excess - stable.weighted(targets, ratios))
    return xp.sum(terms, axis=over), lambda: excess


convex_kl_divergence = generalized_kl_divergence
