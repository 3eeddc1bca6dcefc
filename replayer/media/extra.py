"""The libraries of the extra `media`, which are imported only where they are used."""

from importlib import import_module

from replayer.core.errors import InputError

_LIBRARIES = {"PIL": "Pillow"}


def require(module: str, purpose: str) -> None:
    """`purpose` is a noun phrase, such as "sending images"."""
    try:
        import_module(module)
    except (ImportError, OSError):  # soundfile raises OSError without libsndfile
        raise InputError(
            f"The library {_LIBRARIES.get(module, module)} is missing, and is needed for {purpose}. "
            "Install it with: pip install 'llm-replayer[media]'"
        ) from None
