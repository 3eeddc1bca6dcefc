import pytest

from replayer.core.errors import InputError
from replayer.traces import Reading, read_trace


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a trace, under a name that gives no hint of the format."""

    def read(content, time_unit=None, **options):
        path = tmp_path / "sample.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, Reading(time_unit, **options))

    return read


@pytest.fixture
def refusal(read):
    """The message with which the content is refused."""

    def refusal(content, time_unit=None, **options):
        with pytest.raises(InputError, match=r"sample\.dat") as caught:
            read(content, time_unit, **options)
        return str(caught.value)

    return refusal


@pytest.fixture(params=[None, 40], ids=["one block", "many blocks"])
def any_block_size(request, monkeypatch):
    if request.param:
        for module in ("delimited", "jsonlines"):
            monkeypatch.setattr(
                f"replayer.traces.{module}.blocks",
                lambda file: iter(lambda: file.read(request.param) + file.readline(), ""),
            )
