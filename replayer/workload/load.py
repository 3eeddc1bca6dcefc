"""WORKLOAD and the flags, to a Scenario."""

import dataclasses
import difflib
import os
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from replayer.core.convert import FILE_KEYS, convert
from replayer.core.errors import InputError, flag_name, suggest
from replayer.core.kinds import AUDIO, POOLING
from replayer.media.files import media_kind
from replayer.traces import Reading, read_text
from replayer.traces.sources import Sources, is_stream, listed, stem, without_key
from replayer.workload import servegen
from replayer.workload.batches import holds_batches
from replayer.workload.corpus import KINDS, require_text
from replayer.workload.document import parse_document
from replayer.workload.request_files import kind_of
from replayer.workload.scenario import READING_KEYS, Client, Scenario, Shaping
from replayer.workload.validate import check_version, validate

MAX_SCENARIO_BYTES = 2_000_000
_ABOUT_IMAGES = {"input_tokens": 64, "output_tokens": 128}  # for a workload that is only a folder of them
_OVERRIDES = (*Scenario.__struct_fields__, *READING_KEYS, "api")


def load_scenario(sources: Sources, **overrides: Any) -> Scenario:
    """The scenario for files of traffic, a scenario file or a built-in name. An override of None is not given."""
    workload, *others = names = listed(sources)
    if others or is_stream(workload):
        for file in names:
            if not is_stream(file) and _is_scenario(_locate(file)):
                raise InputError(f"{file} is a scenario, which cannot be joined with other files. Name it alone.")
        return _of_files([without_key(str(file)) for file in names], overrides)
    if servegen.holds_clients(Path(workload)):
        # Its files span weeks, so the window has to be chosen before any request is drawn.
        client = Client(name="servegen", servegen=str(workload), window=overrides.pop("window", None))
        return _override(Scenario(name=Path(workload).stem, clients=(client,)), overrides)
    path = _locate(workload)
    if media := media_kind(path):
        return _of_media(path, media, overrides)
    if _is_scenario(path):
        return _override(_read_scenario(path), overrides)
    return _of_files([str(path)], overrides)


def _of_files(files: list[str], overrides: dict[str, Any]) -> Scenario:
    name, given = stem(files[0]), tuple(files) if files[1:] else files[0]
    reading, api = Reading(columns=overrides.get("columns") or {}), overrides.get("api") or holds_batches(files)
    if api in POOLING and not _has_times(files, dataclasses.replace(reading, kind=api)):
        return _at_its_rate(Client(name=name, requests=given, rate=1.0, api=api), overrides)
    kind = "trace" if overrides.get("prompts") or api else kind_of(files, reading)
    if kind == "trace":
        return _override(Scenario(name=name, clients=(Client(name=name, trace=given),)), overrides)
    return _at_its_rate(Client(name=name, requests=given, rate=None if kind == "log" else 1.0), overrides)


def _has_times(files: list[str], reading: Reading) -> bool:
    return not holds_batches(files) and not files[0].lower().endswith(".txt") and kind_of(files, reading) == "trace"


def _of_media(path: Path, media: str, overrides: dict[str, Any]) -> Scenario:
    """A folder is sent once, unless there is a --duration."""
    keys = overrides.pop(media, None) or {}
    client: dict[str, Any] = {"name": stem(str(path.absolute())), "rate": 1.0, media: {**keys, "folder": str(path)}}
    if media == "audio":
        client["api"] = overrides.get("api") if overrides.get("api") in AUDIO else "transcriptions"
    else:
        client |= _ABOUT_IMAGES
    return _at_its_rate(convert(client, Client, _flag_name), overrides)


def _at_its_rate(client: Client, overrides: dict[str, Any]) -> Scenario:
    scenario = _override(Scenario(name=client.name, clients=(client,)), overrides)
    if client.rate and scenario.rate:  # so that --duration is how long that rate lasts
        return replace(scenario, clients=(replace(scenario.clients[0], rate=scenario.rate),))
    return scenario


def read_settings(path: str | Path, section: str) -> dict[str, Any]:
    """One section of a YAML or JSON file, not yet validated."""
    text = read_text(Path(path))
    try:
        document = parse_document(text, text.lstrip().startswith("{"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(document, dict) or not isinstance(settings := document.get(section), dict):
        raise InputError(f"{path} has no {section!r} section.")
    check_version(document)
    # A fitted replica's file without `replica_format` has a limit that left out the running requests.
    seats, queued = str(settings.get("max_num_seqs")), str(settings.get("max_num_queued_reqs"))
    fitted = list(document) == ["format", "simulator"] and "timing" in settings
    if fitted and seats.isdecimal() and queued.isdecimal():
        return settings | {"max_num_queued_reqs": int(seats) + int(queued)}
    return settings


def builtin_scenarios() -> dict[str, Path]:
    # A wheel carries the folder inside the package; a checkout has it at the top.
    package = Path(__file__).parent
    folder = package / "builtin" if (package / "builtin").is_dir() else package.parents[1] / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _locate(workload: str | Path) -> Path:
    # Unlike Path's methods, these answer "no" for a name too long or a folder that may not be entered.
    exists, is_folder = os.path.exists(workload), os.path.isdir(workload)  # noqa: PTH110, PTH112
    if exists and not is_folder:
        return Path(workload)
    builtin = builtin_scenarios()
    if str(workload) in builtin:
        return builtin[str(workload)]
    if is_folder:
        return Path(workload)
    raise InputError(f"{workload}: no such file, nor a built-in scenario. {suggest(Path(workload).stem, builtin)}")


def _is_scenario(path: Path) -> bool:
    if path.suffix.lower() in (".yaml", ".yml"):
        return True
    # A pipe can be read only once, so it is left for the trace reader.
    if not path.is_file() or path.stat().st_size > MAX_SCENARIO_BYTES:
        return False
    try:
        text = read_text(path)
    except InputError:
        return False
    # Traces come as JSON too. A misspelt "clients" counts, so that the error is about the spelling.
    lists = set(re.findall(r'"(\w+)"\s*:\s*\[\s*[{\]]', text.lower()))
    return bool(difflib.get_close_matches("clients", lists, cutoff=0.8) or re.search(r"(?mi)^clients:", text))


def _read_scenario(path: Path) -> Scenario:
    if path.stat().st_size > MAX_SCENARIO_BYTES:
        raise InputError(f"{path}: a scenario file may have at most {MAX_SCENARIO_BYTES:,} bytes.")
    text = read_text(path)
    is_json = path.suffix.lower() not in (".yaml", ".yml") and text.lstrip().startswith("{")
    try:
        scenario = validate(parse_document(text, is_json))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None

    def placed(file: str) -> str:
        return without_key(file) if is_stream(file) else str(path.parent / os.path.expanduser(file))  # noqa: PTH111

    def beside(client: Client) -> Client:
        files = {key: file for key in (*FILE_KEYS, "requests") if (file := getattr(client, key))}
        if client.tokenizer and os.path.isdir(placed(client.tokenizer)):  # noqa: PTH112
            files["tokenizer"] = client.tokenizer
        found: dict[str, Any] = {
            key: placed(file) if isinstance(file, str) else tuple(map(placed, file)) for key, file in files.items()
        }
        return replace(client, **found, **folders(client))

    def folders(part: Shaping) -> dict[str, Any]:
        media = {key: own for key in ("images", "audio") if (own := getattr(part, key)) and own.folder}
        return {key: replace(own, folder=placed(own.folder)) for key, own in media.items()}

    if scenario.text not in KINDS:
        scenario = replace(scenario, text=placed(scenario.text))
    if scenario.prompts:
        scenario = replace(scenario, prompts=placed(scenario.prompts))
    if os.path.exists(config := path.parent / scenario.simulator.model):  # noqa: PTH110
        scenario = replace(scenario, simulator=replace(scenario.simulator, model=str(config)))
    return replace(
        scenario, name=scenario.name or path.stem, clients=tuple(map(beside, scenario.clients)), **folders(scenario)
    )


def _override(scenario: Scenario, overrides: dict[str, Any]) -> Scenario:
    for key in overrides:
        if key not in _OVERRIDES:
            raise InputError(f"unknown setting {key!r}. {suggest(key, _OVERRIDES)}")
    flags = _given(overrides)
    if isinstance(flags.get("text"), os.PathLike):
        flags["text"] = str(Path(flags["text"]).absolute())
    if "prompts" in flags:
        flags["prompts"] = without_key(str(flags["prompts"]))
    data = msgspec.to_builtins(scenario)
    if "rate" in flags or "time_scale" in flags:
        data |= {"rate": None, "time_scale": None}
    for section in "simulator", "search", "stress":
        data[section] |= _given(flags.pop(section, {}))
    if api := flags.pop("api", None):
        data["clients"] = [{"api": api} | client for client in data["clients"]]
    if "peak" in flags:
        peak = flags["peak"] if isinstance(flags["peak"], dict) else {"factor": flags["peak"]}
        flags["peak"] = (data["peak"] or {}) | peak
    for key in flags.keys() & Shaping.__struct_fields__:
        for client in data["clients"]:
            if isinstance(own := client.pop(key, None), dict) and key in ("images", "audio"):
                client[key] = own | flags[key]
    for key in filter(flags.__contains__, READING_KEYS):
        value = flags.pop(key)
        recorded = [client for client in data["clients"] if client.keys() & {"trace", "requests", "prompts"}]
        if key in ("time_unit", "date_order", "sheet"):
            recorded = [client for client in recorded if "rate" not in client]
        if not recorded and value and key != "tokenizer":  # which is the target's too
            flag = "--column" if key == "columns" else _flag_name(key)
            raise InputError(f"{flag} is for traces, and this scenario has none. Leave it out.")
        for client in recorded:
            client[key] = (client.get(key) or {}) | value if key == "columns" else value
    # The file has passed by itself, so whatever fails now is a flag.
    scenario = validate(data | flags, _flag_name)
    require_text(scenario.text)
    return scenario


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """A repeatable flag that was never used arrives as an empty list."""
    return {key: value for key, value in settings.items() if value is not None and (key != "slo" or len(value))}


def _flag_name(path: str) -> str:
    return path if path.startswith(("simulator.", "peak.", "images.", "audio.")) else flag_name(path)
