"""The configurations of a sweep, and which of their flags the twin models."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from replayer.core.errors import InputError
from replayer.core.server_command import PORT, filled, placeholders, refuse_unfilled, secrets

MOST_CANDIDATES = 64
# The flags of vLLM, SGLang and llama-server that take a count, each with the twin's setting.
_COUNTS = {
    **dict.fromkeys(("--max-num-seqs", "--max-running-requests", "--parallel", "-np"), "max_num_seqs"),
    **dict.fromkeys(("--max-num-batched-tokens", "--chunked-prefill-size", "--batch-size"), "max_num_batched_tokens"),
    **dict.fromkeys(("--num-gpu-blocks-override", "--kv-blocks"), "kv_blocks"),
}
_SWITCHES = {
    "--enable-prefix-caching": ("enable_prefix_caching", True),
    "--no-enable-prefix-caching": ("enable_prefix_caching", False),
}


@dataclass(frozen=True, eq=False)
class Configuration:
    name: str
    words: tuple[str, ...]
    settings: dict[str, Any]  # of the twin, as its flags state them
    family: tuple[str, ...]  # its other words, and the names of those settings: one twin predicts only its own family
    off_centre: float = 0  # how far its values are from the middle of their lists

    def distance(self, other: "Configuration") -> float:
        """In doublings, within a family."""
        pairs = ((value, other.settings[name]) for name, value in self.settings.items())
        return sum(abs(math.log2(a / b)) if type(a) is int else 2 * (a != b) for a, b in pairs)


def configurations(commands: Sequence[Sequence[str]], varied: Mapping[str, Sequence[Any]]) -> list[Configuration]:
    """Each command, with every combination of the values that it has placeholders for."""
    names = {name for words in commands for name in placeholders(words)} - {PORT}
    for name in (name for name in varied if name not in names):
        raise InputError(f"--vary {name} changes nothing, since --start has no {{{name}}}. Add it, or leave it out.")
    found: dict[tuple[str, ...], Configuration] = {}
    for number, words in enumerate(commands, 1):
        refuse_unfilled(words, list(varied))
        own = {name: [str(each) for each in values] for name, values in varied.items() if name in placeholders(words)}
        if len(found) + math.prod(map(len, own.values())) > MOST_CANDIDATES:
            raise InputError(f"That makes over {MOST_CANDIDATES} configurations. Give --vary fewer values.")
        for values in product(*own.values()):
            chosen = dict(zip(own, values, strict=True))
            command = filled(words, chosen)
            parts = [f"{name}={'***' if value in secrets(command) else value}" for name, value in chosen.items()]
            name = " ".join([f"command {number}", *parts] if commands[1:] else parts)
            off_centre = sum(abs(own[key].index(value) - len(own[key]) // 2) for key, value in chosen.items())
            found.setdefault(command, Configuration(name, command, *_modelled(command), off_centre))
    if len({each.name for each in found.values()}) < len(found):
        raise InputError("--vary cannot fill a key or a password, since its values name the configurations.")
    return list(found.values())


def _modelled(command: Sequence[str]) -> tuple[dict[str, Any], tuple[str, ...]]:
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    settings, others = dict[str, Any](), list[str]()
    for word in words:
        flag = others[-1].replace("_", "-") if others else ""
        if flag in _COUNTS and re.fullmatch(r"[1-9][0-9]{0,8}", word):
            settings[_COUNTS[flag]] = int(word)
            others.pop()
        elif word in _SWITCHES:
            settings.update([_SWITCHES[word]])
        else:
            others.append(word)
    return settings, (*others, *sorted(settings))
