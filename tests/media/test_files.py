import subprocess
import sys

import pytest

from replayer.core.errors import InputError
from replayer.media.files import media_kind
from replayer.media.images import Images


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ("deep/a.JPG a.txt a.json .DS_Store ._a.wav ._b.wav .git/a.csv .git/b.csv", "images"),
        ("a.m4a metadata.csv", "audio"),
        ("a.wav b.flac cover.png", "audio"),
        ("a.csv b.jsonl.gz chart.png", None),
        ("a.json", None),
    ],
)
def test_a_folder_is_what_it_mainly_holds(tmp_path, names, kind):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert media_kind(tmp_path) == kind


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(InputError, match=r"Pillow .*pip install 'llm-replayer\[media\]'"):
        Images.generated([(8, 8)], 0)


def test_importing_needs_no_media_library():
    code = (
        "import sys; sys.modules.update(PIL=None, soundfile=None); import replayer.media.images, replayer.media.audio"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
