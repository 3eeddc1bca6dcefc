"""What a user says of the replica behind a result: its name, hardware, price and power."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from replayer.core.errors import InputError

Labels = Mapping[str, str | float] | Sequence[str] | str | None

# Each is for one whole replica.
_FIGURES = {"gpus": "gpus=2", "price": "price=4.50, for an hour", "watts": "watts=1400"}
_ALIASES = {"price_per_hour": "price", "gpu_count": "gpus", "power": "watts", "gpu": "hardware"}


def parse_labels(given: Labels) -> dict[str, str]:
    """From a mapping or from KEY=VALUE texts. An empty value stands for no label."""
    if isinstance(given, Mapping):
        pairs = [(key, "=", str(value)) for key, value in given.items()]
    else:
        pairs = [text.partition("=") for text in ([given] if isinstance(given, str) else given or ())]
    labels = {}
    for written, equals, value in pairs:
        key = written.strip().lower().replace("-", "_")
        key = _ALIASES.get(key, key)
        if not key or not equals:
            raise InputError(f"A label is KEY=VALUE, such as hardware=H100 or price=4.50, not {written!r}.")
        if key not in _FIGURES and (near := get_close_matches(key, _FIGURES, cutoff=0.78)):
            raise InputError(f"The label {written!r} would not be used in any figure. Did you mean {near[0]!r}?")
        labels[key] = value.strip()
        if key in _FIGURES and labels[key] and not figure(labels, key):
            raise InputError(f"The label {key} must be a number above zero, such as {_FIGURES[key]}; not {value!r}.")
    return labels


def figure(labels: Mapping[str, str], key: str) -> float | None:
    """A MIG slice may be written as a fraction, such as 1/7."""
    above, _, below = labels.get(key, "").partition("/")
    try:
        value = float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        return None
    return value if 1e-9 <= value <= 1e12 else None
