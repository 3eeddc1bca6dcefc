"""Speech from espeak-ng, for a user who has no recordings."""

import random
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from replayer.core.errors import InputError

_SENTENCE = re.compile(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){5,25}\.(?= )")  # words alone, without code
_SENTENCES_A_FILE = 12  # about a minute


def speech_files(folder: Path, seed: int) -> Iterator[Path]:
    """Endless WAV files of English prose. Each replaces the last."""
    from pydoc_data.topics import topics

    if not (program := shutil.which("espeak-ng")):
        raise InputError(
            "There is no audio to send, and espeak-ng is not installed to speak some. "
            "Give --audio FOLDER, or install it, as with: apt-get install espeak-ng"
        )
    sentences = sorted(set(_SENTENCE.findall(" ".join(" ".join(topics.values()).split()))))
    draw, path = random.Random(seed), folder / "speech.wav"
    while True:
        text = " ".join(draw.sample(sentences, _SENTENCES_A_FILE))
        done = subprocess.run(
            [program, "-v", "en-us", "-w", path, "--stdin"], input=text, text=True, capture_output=True, check=False
        )
        if done.returncode:
            why = done.stderr.strip() or f"exit status {done.returncode}"
            raise InputError(f"espeak-ng failed ({why}). Repair it, or give --audio FOLDER.")
        yield path
