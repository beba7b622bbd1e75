"""Tell a misspelled hyperparameter from a label, and find the name that was meant."""

import difflib
import re
from collections.abc import Collection, Iterable

_SAME_MEANING = [
    {"lr", "learning_rate", "step_size", "stepsize", "eta", "rate"},
    {"betas", "b1", "b2", "beta1", "beta2", "beta_1", "beta_2"},
    {"eps", "epsilon"},
    {"weight_decay", "wd", "l2", "weightdecay"},
    {"alpha", "rho", "decay"},
    {"clip_norm", "clipnorm", "global_clipnorm", "max_norm", "max_grad_norm"},
    {"clip_value", "clipvalue"},
]
_FIRST_MOMENT = ("momentum", "betas", "b1", "beta_1")


def synonym(name: str, known: Iterable[str]) -> str | None:
    """Return what `known` calls the argument that another library calls `name`."""
    names = next((names for names in _SAME_MEANING if name in names), set())
    matches = sorted(names.intersection(known))
    return min(matches, key=lambda match: match[-1] != name[-1]) if matches else None


def letters(name: str) -> str:
    """Drop the case and the separators."""
    return re.sub(r"[\W_]", "", name.lower())


def near_miss(name: str, known: Collection[str]) -> str | None:
    """Return the argument that `name` is a slip for. `max_lr` and `momentum0` are none."""
    if name in _FIRST_MOMENT and (meant := [x for x in _FIRST_MOMENT if x in known]):
        return meant[0]
    spellings = {letters(x): x for x in known}
    for word in ("lr", "learning_rate", "epsilon"):
        if other := synonym(word, known):
            spellings.setdefault(letters(word), other)
    typed = letters(name)
    if typed in spellings or typed.rstrip("0123456789") in spellings:
        return spellings.get(typed)
    for right, argument in spellings.items():
        if typed[:1] != right[:1] or abs(len(typed) - len(right)) > 1 + (len(right) > 8):
            continue
        is_close = difflib.SequenceMatcher(None, typed, right).ratio() >= 0.8
        if sorted(typed) == sorted(right) or (is_close and len(right) > 4):
            return argument
    return None


def unknown_argument(owner: str, name: str, known: list[str]) -> TypeError:
    """Return the error for a keyword that `owner` does not take."""
    close = difflib.get_close_matches(name, known, 1)
    guess = synonym(name, known) or near_miss(name, known) or next(iter(close), None)
    advice = f"did you mean {guess!r}?" if guess else f"it takes {', '.join(known)}"
    return TypeError(f"{owner} has no argument {name!r}; {advice}")
