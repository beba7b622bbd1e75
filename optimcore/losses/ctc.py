"""Connectionist temporal classification: the likelihood of labels, over all their alignments."""

import math
from typing import Any, NamedTuple

from optimcore.arrays import validation
from optimcore.arrays.autodiff import untracked
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype, device_of
from optimcore.losses import checks
from optimcore.losses.gradients import LossesAndGradient, attach, definition_of, with_gradient
from optimcore.losses.stable import balanced, log_softmax, masked, nan_unless, one_hot, sigmoid


@with_gradient
def ctc_loss(
    logits: Array,
    logit_paddings: Array,
    labels: Array,
    label_paddings: Array,
    *,
    blank_id: int = 0,
    log_epsilon: Scalar = -1e5,
) -> Array:
    """Return `-log(sum(p(alignment)))` for each sequence, over the alignments that spell it.

    An alignment gives each frame a class, with probability `softmax(logits)`. It spells what is
    left once its runs are merged and its blanks dropped. Labels that do not fit in their frames,
    with a blank between repeats, have no alignment and give no gradient.

    Args:
        logits: Of shape `(batch, frames, classes)`; the blank is one of the classes.
        logit_paddings: Of shape `(batch, frames)`: 1 for a frame to skip, and otherwise 0.
        labels: Integers of shape `(batch, length)`: any class but the blank.
        label_paddings: Of shape `(batch, length)`: each row is zeros, then ones for its padding.
        blank_id: The class of the blank. A negative one counts from the end.
        log_epsilon: Stands for `log(0)`, the score of a forbidden move. Labels that do not fit in
            their frames cost about `-log_epsilon`, and a loss above that may be understated. `-inf`
            gives the exact loss however large, and infinity for such labels.
    """
    lattice = _Lattice(logits, logit_paddings, labels, label_paddings, blank_id, log_epsilon)
    return lattice.losses_and_gradient()


def ctc_loss_with_forward_probs(
    logits: Array,
    logit_paddings: Array,
    labels: Array,
    label_paddings: Array,
    *,
    blank_id: int = 0,
    log_epsilon: Scalar = -1e5,
) -> tuple[Array, Array, Array]:
    """Return `ctc_loss`, whose arguments these are, and the forward log-probabilities.

    `value_and_grad` of this function is that of `ctc_loss`.

    Returns:
        `(losses, on_blank, on_label)`. `on_blank[t, b, n]`, of shape `(frames, batch, length + 1)`,
        is the log-probability that the frames up to `t` spell `n` labels and end in a blank; at
        the last frame, that they spell them with any ending. `on_label[t, b, n]`, of shape
        `(frames, batch, length)`, is that they spell `n + 1` labels and end in the last of those.
    """
    lattice = _Lattice(logits, logit_paddings, labels, label_paddings, blank_id, log_epsilon)
    return lattice.losses_and_gradient()[0], *lattice.forward_log_probs()


attach(ctc_loss_with_forward_probs, definition_of(ctc_loss))


class _State(NamedTuple):
    """Log-probabilities after some frames, for each sequence and each place in its labels."""

    on_blank: Array
    on_label: Array


class _Junction(NamedTuple):
    """Where two routes meet, with the log-probability of each."""

    first: Array
    second: Array

    def total(self) -> Array:
        return array_namespace(self.first).logaddexp(self.first, self.second)

    def divide(self, flow: Array) -> tuple[Array, Array]:
        """Share `flow` between the routes in proportion to their probabilities."""
        differ = self.first != self.second  # Both may be -inf.
        # Shares taken as `exp(route - total)` would not add up to 1 once the total is rounded.
        lead = masked(self.first, differ) - masked(self.second, differ)
        return flow * sigmoid(lead), flow * sigmoid(-lead)


class _Lattice:
    """The forward recursion over a batch, and the backward one that gives its gradient."""

    def __init__(
        self,
        logits: Array,
        logit_paddings: Array,
        labels: Array,
        label_paddings: Array,
        blank_id: int,
        log_epsilon: Scalar,
    ) -> None:
        logits, self.is_frame = _checked_frames(logits, logit_paddings, labels, label_paddings)
        batch, frames, classes = logits.shape
        self.blank_id = _checked_blank(blank_id, classes)
        self.labels, is_label = _checked_labels(labels, label_paddings, logits, self.blank_id)
        log_epsilon = validation.real("log_epsilon", log_epsilon, "below 0", lambda x: x < 0)
        xp = self.xp = array_namespace(logits)
        length = self.labels.shape[1]

        spelt = xp.sum(astype(is_label, self.labels.dtype), axis=1)
        ahead = xp.concat([self.labels, xp.full_like(spelt, -1)[:, None]], axis=1)[:, 1:]
        repeats = (self.labels == ahead) & is_label & ~one_hot(spelt - 1, length)
        needed = spelt + xp.sum(astype(repeats, spelt.dtype), axis=1)
        self.fits = needed <= xp.sum(astype(self.is_frame, spelt.dtype), axis=1)
        logits = xp.where(self.fits[:, None, None], logits, untracked(logits))
        self.log_probs = log_softmax(masked(logits, self.is_frame[..., None]))
        # Padding may hold any integer.
        is_class = ((self.labels >= 0) & (self.labels < classes))[:, None, :]
        indices = xp.broadcast_to(
            masked(self.labels[:, None, :], is_class, 0), (batch, frames, length)
        )
        label_scores = masked(xp.take_along_axis(self.log_probs, indices, axis=-1), is_class)
        self.is_valid = (is_class[:, 0, :] & (self.labels != self.blank_id)) | ~is_label

        self.is_end = one_hot(spelt, length + 1)
        like = {"dtype": logits.dtype, "device": device_of(logits)}
        self.no_route = xp.full((batch, 1), -math.inf, **like)
        forbidden = xp.zeros((batch, length + 1), **like) + astype(log_epsilon, logits.dtype)
        # A label that is followed by its like can be left only through a blank.
        self.leave_freely = masked(forbidden[:, 1:], self.labels == ahead)
        self.leave_by_blank = masked(forbidden[:, 1:], self.labels != ahead)

        state = _State(
            masked(forbidden, ~one_hot(xp.zeros_like(spelt), length + 1)), forbidden[:, 1:]
        )
        self.states = [state]
        for t in range(frames):
            _, to_blank, to_label = self._junctions(state)
            is_frame, blank_score = self.is_frame[:, t, None], self.log_probs[:, t, self.blank_id]
            state = _State(
                xp.where(is_frame, to_blank.total() + blank_score[:, None], state.on_blank),
                xp.where(is_frame, to_label.total() + label_scores[:, t, :], state.on_label),
            )
            self.states.append(state)
        self.ending = _Junction(state.on_blank, self._past(state.on_label))

    def _past(self, on_label: Array) -> Array:
        """Move each label's score to the place of the blank that follows it."""
        return self.xp.concat([self.no_route, on_label], axis=1)

    def _junctions(self, state: _State) -> tuple[_Junction, _Junction, _Junction]:
        """Return the routes to the gap before each label, and from there into the next frame."""
        to_gap = _Junction(state.on_blank, self._past(state.on_label + self.leave_freely))
        gap = to_gap.total()
        to_blank = _Junction(gap, self._past(state.on_label + self.leave_by_blank))
        return to_gap, to_blank, _Junction(gap[:, :-1], state.on_label)

    def forward_log_probs(self) -> tuple[Array, Array]:
        xp = self.xp
        on_blank = xp.stack([*(state.on_blank for state in self.states[1:-1]), self.ending.total()])
        on_label = xp.stack([state.on_label for state in self.states[1:]])
        return xp.minimum(on_blank, 0.0), xp.minimum(on_label, 0.0)

    def losses_and_gradient(self) -> LossesAndGradient:
        xp = self.xp
        losses = -xp.sum(masked(self.ending.total(), self.is_end), axis=1)
        # Rounding, or a mild `log_epsilon`, can lift a probability above 1. A NaN keeps its slope.
        has_slope = self.fits & ~(losses < 0) & (losses != math.inf)
        return nan_unless(
            lambda: xp.all(self.is_valid, axis=1)[:, None, None],
            xp.maximum(losses, 0.0),
            lambda: self._gradient(has_slope),
        )

    def _gradient(self, has_slope: Array) -> Array:
        """Return the softmax, less the share of the alignments that give a frame each class."""
        xp, dtype, classes = self.xp, self.log_probs.dtype, self.log_probs.shape[-1]
        on_blank, past_label = self.ending.divide(astype(self.is_end, dtype))
        on_label = past_label[:, 1:]
        nothing = xp.zeros_like(self.no_route)
        shares = []
        for t in reversed(range(len(self.states) - 1)):
            shares.append(xp.concat([xp.sum(on_blank, axis=1, keepdims=True), on_label], axis=1))
            to_gap, to_blank, to_label = self._junctions(self.states[t])
            gap_to_blank, left_by_blank = to_blank.divide(on_blank)
            gap_to_label, stayed = to_label.divide(on_label)
            gap = gap_to_blank + xp.concat([gap_to_label, nothing], axis=1)
            was_blank, left_freely = to_gap.divide(gap)
            is_frame = self.is_frame[:, t, None]
            on_blank = xp.where(is_frame, was_blank, on_blank)
            on_label = xp.where(is_frame, stayed + (left_freely + left_by_blank)[:, 1:], on_label)

        blanks = xp.full_like(nothing, self.blank_id, dtype=self.labels.dtype)
        class_of_share = astype(one_hot(xp.concat([blanks, self.labels], axis=1), classes), dtype)
        probs = xp.exp(self.log_probs)
        gradient = balanced(probs - xp.stack(shares[::-1], axis=1) @ class_of_share, probs)
        return masked(gradient, (self.is_frame & has_slope[:, None])[..., None])


def _checked_frames(logits: Any, paddings: Any, *others: Any) -> tuple[Array, Array]:
    """Return the logits, and which of their frames are not padding."""
    logits = checks.floating("logits", logits, paddings, *others)
    if logits.ndim != 3 or 0 in logits.shape[1:]:
        raise ValueError(
            "logits must have shape (batch, frames, classes), with at least one frame and one "
            f"class, not {tuple(logits.shape)}; give a single sequence a batch axis of length 1"
        )
    return logits, _unpadded("logit_paddings", paddings, logits, logits.shape[:2], "frame")


def _checked_blank(blank_id: Any, classes: int) -> int:
    if validation.whole("blank_id", blank_id, -classes) >= classes:
        raise ValueError(
            f"blank_id must be below {classes}, the number of classes, not {blank_id}; the logits "
            "need a class for the blank too"
        )
    return int(blank_id) % classes


def _checked_labels(
    labels: Any, paddings: Any, logits: Array, blank_id: int
) -> tuple[Array, Array]:
    """Return the labels, and which of them are not padding."""
    labels = checks.integers("labels", labels, logits)
    if labels.ndim != 2 or labels.shape[0] != logits.shape[0]:
        raise ValueError(
            f"labels must have shape ({logits.shape[0]}, length), a row for each sequence of "
            f"logits, not {tuple(labels.shape)}; see that the batch is the first axis of both"
        )
    is_label = _unpadded("label_paddings", paddings, logits, labels.shape, "label")
    if labels.shape[1] > 1:
        is_padding = ~is_label
        expected = "1 from a row's first 1 to its end (pad on the right)"
        checks.require(
            "label_paddings", is_padding[:, 1:], is_padding[:, 1:], expected, is_padding[:, :-1]
        )
    checks.class_indices("labels", labels, logits.shape[-1], is_label)
    expected = f"other than blank_id, {blank_id}, unless label_paddings marks them"
    return checks.require("labels", labels, labels != blank_id, expected, is_label), is_label


def _unpadded(name: str, value: Any, logits: Array, shape: tuple[int, ...], item: str) -> Array:
    paddings = checks.beside(name, value, logits)
    return ~checks.binary(name, checks.exact_shape(name, paddings, shape, f"one for each {item}"))
