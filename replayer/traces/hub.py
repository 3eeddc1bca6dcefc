"""A data set's files on the Hugging Face Hub, by an address such as hf://datasets/OWNER/NAME@REVISION/PATH."""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from replayer.core.errors import InputError
from replayer.core.text import printable

_ADDRESS = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@(refs/convert/\w+|[^/]+))?(?:/(.*))?", re.IGNORECASE)
_SHARD = re.compile(r"(-\d+-of-\d+(-\w+)?|(?<=/)\d+)(?=\.)")
_NOT_ROWS = ("dataset_infos.json", "dataset_info.json", "dataset_dict.json", "state.json")


def is_on_hub(source: str | Path) -> bool:
    return str(source).lower().startswith("hf://")


def hub_files(address: str, suffixes: Collection[str]) -> dict[str, Path]:
    """By their own addresses. The path may be a file, a pattern, or a folder that holds one split."""
    import huggingface_hub as hub

    if not (parts := _ADDRESS.fullmatch(address)):
        raise InputError(f"{printable(address)} names no data set. Write hf://datasets/OWNER/NAME/FILE.")
    repo, revision, path = parts[1], parts[2] and unquote(parts[2]), (parts[3] or "").strip("/")

    def holds_rows(name: str) -> bool:
        return name not in _NOT_ROWS and any(suffix.lower() in suffixes for suffix in PurePosixPath(name).suffixes)

    try:
        names = [path]
        if "*" in path or not holds_rows(path):
            listed = hub.list_repo_files(repo, repo_type="dataset", revision=revision)
            pattern = path if "*" in path else f"{path}/*".lstrip("/")
            names = sorted(name for name in listed if fnmatch(name, pattern) and holds_rows(name))
            splits = list(dict.fromkeys(_SHARD.sub("*", name) for name in names))
            if not names:
                raise InputError(f"{address} has no Parquet, JSON or CSV file. Check the address.")
            if len(splits) > 1 and "*" not in path:
                choices = printable(", ".join(splits[:8]) + (", ..." if splits[8:] else ""))
                raise InputError(f"{address} has several sets of files: {choices}. Add one to the address.")
        return {
            f"hf://datasets/{repo}/{name}": Path(
                hub.hf_hub_download(repo, name, repo_type="dataset", revision=revision)
            )
            for name in names
        }
    except InputError:
        raise
    except Exception as error:  # its errors and its HTTP library's have no common type
        cause = printable(" ".join(str(error).split()) or type(error).__name__, 200).rstrip(".")
        advice = "Check the address, and set HF_TOKEN for a gated or private data set"
        raise InputError(f"{address} cannot be downloaded: {cause}. {advice}.") from None
