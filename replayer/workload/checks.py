"""What a scenario's types cannot say: which keys go together, and whether its texts can be read."""

from collections import Counter
from itertools import product

from replayer.core.convert import Naming
from replayer.core.errors import InputError
from replayer.core.kinds import AUDIO, KINDS, POOLING
from replayer.core.options import Settings
from replayer.core.slo import parse_slos
from replayer.core.units import parse_duration
from replayer.workload.pipelines import pipelines
from replayer.workload.scenario import ChatImages, Client, LogNormal, Scenario, image_size
from replayer.workload.window import parse_window

_LENGTHS = ("input_tokens", "output_tokens")
_ARRIVALS = ("rate", "arrivals", "cv", "burst_limit", "curve")
_GENERATED = ("lengths_from", "session", "agent")
_OF_TRACES = ("time_unit", "date_order", "only", "wait_for_answers", "max_gap", "spread", "loop")
_OF_FILES = ("skip_bad_rows", "columns", "tokenizer")
_EXCLUSIVE = (
    ("trace", "servegen"),
    ("prompts", "servegen"),
    *(("requests", key) for key in ("trace", "servegen", "lengths_from", "prompts")),
    ("hit_rate", "system_prompt_tokens"),
    *(
        ("after", key)
        for key in (*_ARRIVALS, "trace", "servegen", "session", "agent", "window", "offset", "time_scale")
    ),
    *(("agent", key) for key in ("session", "prompts", "requests")),
    *(("lengths_from", key) for key in (*_LENGTHS, "prompts")),
    *product(("prompts", "requests"), ("input_tokens", "session", "hit_rate", "system_prompt_tokens", "input_scale")),
)
_USES = {"batch": "embeddings and rerank", "images": "chat", "audio": "transcriptions and realtime"}
_OF_TEXT = ("session", "agent", "prompts", "cancel", "stream", "system_prompt_tokens", "hit_rate", "images")
_POSITIVE_DURATIONS = (
    "duration",
    "step_duration",
    "budget",
    "max_gap",
    "loop",
    "spread",
    "hold",
    "patience",
    "period",
    "soak",
    "queue",
    "prefill",
    "decode",
    "network",
)
_RANGES = {
    "max_rate": (1e-4, 1e6),
    "rates": (1e-4, 1e6),
    "step_requests": (1, 1e6),
    **dict.fromkeys(("input_scale", "output_scale"), (1e-6, 1e4)),
    **dict.fromkeys(("low_factor", "peak_factor", "growth_factor"), (1e-3, 1e3)),
}
_PAUSES = ("think_time", "tool_time", "backoff")
_DURATIONS = (*_POSITIVE_DURATIONS, *_PAUSES, "offset", "start", "ramp", "decay", "peak_at", "warm_up")


def check_scenario(scenario: Scenario, naming: Naming) -> None:
    if scenario.rate is not None and scenario.time_scale is not None:
        raise InputError(f"{naming('rate')} and {naming('time_scale')} both set the speed. Keep one.")
    _check_parts(scenario, "", naming)
    parse_slos(scenario.slo_texts)
    for index, client in enumerate(scenario.clients):
        _check_client(client, f"clients[{index}]")
        _check_content(scenario.shaped(client), f"clients[{index}]")
    name, count = Counter(client.name for client in scenario.clients).most_common(1)[0]
    if count > 1:
        raise InputError(f"clients: {count} clients are named {name!r}. Give each its own name.")
    pipelines(scenario.clients)
    for key, use in _USES.items():
        if getattr(scenario, key) and not any(getattr(scenario.shaped(each), key) for each in scenario.clients):
            raise InputError(f"{naming(key)} is for {use}, and this workload has none. Check --api, or leave it out.")
    if len({candidate.name for candidate in scenario.candidates}) < len(scenario.candidates):
        raise InputError("candidates: two have the same name. Give each its own.")
    recorded = [client.recorded for client in scenario.clients if not client.after]
    folders = [media and media.folder for each in scenario.clients for media in (each.audio, each.images)]
    if scenario.duration is None and not any(
        [*folders, *(each.servegen or each.trace or each.requests for each in scenario.clients)]
    ):
        raise InputError("Generated clients need a duration. Add one, such as 'duration: 10m'.")
    if scenario.duration is not None and all(recorded):
        raise InputError(
            f"{naming('duration')}: only generated clients use it. Cut a trace with 'window: ..{scenario.duration}', "
            f"or repeat it with 'loop: {scenario.duration}'."
        )
    if scenario.prompts and not any(client.trace for client in scenario.clients):
        raise InputError(f"{naming('prompts')} is for traces, and this scenario has none. Leave it out.")
    for key in ("max_gap", "spread", "loop") if not any(recorded) else ():
        if getattr(scenario, key) and (key == "loop" or not any(client.trace for client in scenario.clients)):
            raise InputError(f"{naming(key)} is for traces, and this scenario has none. Leave it out.")


def _check_parts(part: Settings, path: str, naming: Naming) -> None:
    """Durations, windows and ranges, wherever they stand."""
    for key in part.__struct_fields__:
        value, place = getattr(part, key), f"{path}.{key}".lstrip(".")
        if isinstance(value, Settings):
            _check_parts(value, place, naming)
        elif key == "clients" and isinstance(part, Scenario):
            for index, client in enumerate(value):
                _check_parts(client, f"clients[{index}]", str)
        elif key in _RANGES and value:
            least, most = _RANGES[key]
            if not all(least <= each <= most for each in (value if isinstance(value, tuple) else [value])):
                raise InputError(f"{naming(place)}: must be from {least:g} to {most:,.0f}.")
        elif key == "window" and value is not None:
            parse_window(value, naming(place))
        elif key == "min" and value > (most := getattr(part, "max")):  # noqa: B009 (only some structs have it)
            raise InputError(f"{path}: min {value} is above max {most}.")
        elif key in _DURATIONS and isinstance(value, str) and (key, value) != ("spread", "auto"):
            seconds = parse_duration(value, naming(place))
            if not seconds and key in _POSITIVE_DURATIONS:
                raise InputError(f"{naming(place)}: must be above zero.")
    for text in part.size if isinstance(part, ChatImages) else ():
        image_size(text, naming(f"{path}.size"))
    if isinstance(part, LogNormal) and not part.min <= part.median <= part.max:
        raise InputError(f"{path}: the median {part.median:g} must lie between min and max.")


def _check_content(client: Client, path: str) -> None:
    unfit = [*_OF_TEXT, *(("batch", "requests") if client.api in AUDIO else ("audio",))] if client.api in KINDS else []
    unfit += ["batch", "audio"] if client.api not in KINDS and (client.api or not client.trace) else []
    unfit += ["query_tokens"] if client.api != "rerank" else []
    for key in (key for key in unfit if getattr(client, key)):
        raise InputError(f"{path}.{key}: the API {client.api or 'chat'} has no use for this. Remove it, or set 'api'.")
    if client.think_time and not client.after:
        raise InputError(f"{path}.think_time: this key is only for a client with 'after'. Remove it.")
    if client.api in POOLING and client.requests and client.recorded:
        raise InputError(f"{path}: a file of texts to embed or rerank has no times. Give the client a rate.")
    for key in ("session", "agent", "requests", "prompts", "wait_for_answers") if client.images else ():
        if getattr(client, key):
            raise InputError(f"{path}: 'images' and {key!r} cannot go together. Remove one of them.")
    if client.images and client.images.folder and client.images.size:
        raise InputError(f"{path}.images: a folder's images are sent at their own size. Remove 'size'.")


def _check_client(client: Client, path: str) -> None:
    def given(key: str) -> bool:
        return getattr(client, key) not in (None, ()) and getattr(client, key) is not False

    for one, other in _EXCLUSIVE:
        if given(one) and given(other):
            raise InputError(f"{path}: {one!r} and {other!r} cannot go together. Remove one of them.")
    if (agent := client.agent) and (agent.compact_to_tokens or -1) >= (agent.compact_at_tokens or 0):
        raise InputError(f"{path}.agent: compact_to_tokens needs a compact_at_tokens that is larger.")
    if (client.arrivals in ("gamma", "weibull")) != (client.cv is not None) and not client.recorded:
        raise InputError(
            f"{path}: gamma or weibull 'arrivals' and 'cv' go together. Write both, as with 'cv: 2', or neither."
        )
    if client.recorded or client.trace:
        unused = (*(_ARRIVALS if client.recorded else ()), *_GENERATED, *(() if client.servegen else _LENGTHS))
        for key in filter(given, unused):
            raise InputError(f"{path}.{key}: a client with a trace takes this from the trace. Remove one of them.")
        if client.loop and client.rate:
            raise InputError(f"{path}.loop: with a rate, the trace's tasks repeat for the scenario's duration anyway.")
        return
    own = client.prompts or client.requests
    lengths = () if client.api in AUDIO else _LENGTHS[:1] if client.api in POOLING else _LENGTHS
    needed = (*(() if client.after else ("rate",)), *(() if client.lengths_from or own else lengths))
    if missing := [key for key in needed if not given(key)]:
        raise InputError(f"{path}: {client.name!r} needs either a trace, or {' and '.join(missing)} to be generated.")
    allowed = ("columns", "sheet", "tokenizer") if client.lengths_from else _OF_FILES if own else ()
    for key in (key for key in (*_OF_TRACES, "sheet", *_OF_FILES) if given(key) and key not in allowed):
        raise InputError(f"{path}.{key}: this key is only for a client with a trace. Remove it.")
