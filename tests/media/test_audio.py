import io
import pickle
import shutil

import numpy as np
import pytest
import soundfile

from replayer.core.errors import InputError
from replayer.media import files
from replayer.media.audio import SAMPLE_RATE, Audio, frames, survey_audio


def tone(seconds, rate, hertz=440):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def samples(pieces):
    return np.frombuffer(b"".join(pieces), "<i2")


@pytest.fixture
def ramps(tmp_path):
    """Each sample is twice its place in the whole."""
    for name, values in zip("ab", np.split(np.arange(0, 32000, 2, np.int16), [4000]), strict=True):
        soundfile.write(tmp_path / f"{name}.wav", values, SAMPLE_RATE)
    return pickle.loads(pickle.dumps(Audio.of_files(survey_audio(tmp_path))))


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [("a.wav", 8000, "PCM_U8"), ("a.WAV", 48000, "FLOAT"), ("a.flac", 44100, "PCM_24"), ("a.ogg", 22050, "VORBIS"),
     ("a.ogg", 48000, "OPUS"), ("a.mp3", 44100, None)],
)  # fmt: skip
def test_any_format_becomes_the_same_mono_wav(tmp_path, name, rate, subtype):
    soundfile.write(tmp_path / name, np.outer(tone(1.5, rate), [1.5, 0.5]), rate, subtype)
    (file,) = survey_audio(tmp_path)
    assert file.duration_s == pytest.approx(1.5)
    heard, heard_rate = soundfile.read(io.BytesIO(b"".join(Audio.of_files([file]).wav(0, 1.5, 7))))
    assert heard_rate == SAMPLE_RATE
    assert np.abs(heard - tone(1.5, SAMPLE_RATE)).mean() < 0.02


def test_resampling_has_no_aliases_and_no_seams(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(41, 44100, 441.3) + tone(41, 44100, 12000), 44100)
    heard = samples(Audio.of_files(survey_audio(tmp_path)).pcm(0, 41, 0)) / 32768
    assert np.abs(heard - tone(41, SAMPLE_RATE, 441.3))[50:-50].max() < 0.002


def test_a_clip_starts_at_its_start_and_wraps(ramps):
    assert (samples(ramps.pcm(1, 2, 99)) // 2 == 4000 + np.arange(32000) % 12000).all()
    assert [len(samples(ramps.pcm(0, seconds, 1))) for seconds in (0, 0.001, 0.33333)] == [0, 16, 5333]


def test_stretches_start_all_over_and_wrap(ramps):
    stretches = [samples(ramps.pcm(-1, 1.2, serial)) // 2 for serial in range(400)]
    assert all((each == (each[0] + np.arange(19200)) % 16000).all() for each in stretches)
    assert {each[0] // 1000 for each in stretches} == set(range(16))


@pytest.mark.parametrize("clip", [0, -1])
def test_serials_differ_even_in_silence(tmp_path, clip):
    soundfile.write(tmp_path / "a.wav", np.zeros(4000), SAMPLE_RATE)
    audio, serials = Audio.of_files(survey_audio(tmp_path)), [0, *(2**bit for bit in range(65))]
    assert len({b"".join(audio.pcm(clip, 0.5, serial)) for serial in serials}) == len(serials)


def test_frames_cross_pieces(ramps):
    pcm = ramps.pcm(0, 1.05, 3)
    assert [len(frame) for frame in frames(pcm, 0.1)] == [3200] * 10 + [1600]
    assert b"".join(frames(pcm, 0.1)) == b"".join(pcm)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.aiff"])
def test_a_truncated_file_is_refused_by_name(tmp_path, name):
    soundfile.write(path := tmp_path / name, np.random.default_rng(0).uniform(-0.5, 0.5, 80000), SAMPLE_RATE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name} .*truncated"):
        survey_audio(tmp_path)


def test_a_wav_written_to_a_pipe_is_not_truncated(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(1, 8000), 8000)
    data = bytearray(path.read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    path.write_bytes(data)
    assert survey_audio(path) == [(path, 1)]


def test_unsupported_empty_and_long_files_are_refused_by_name(tmp_path, monkeypatch):
    (tmp_path / "a.m4a").write_bytes(b"\0\0\0\x20ftypM4A " + bytes(500))
    soundfile.write(tmp_path / "b.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "c.wav", np.zeros(9000), 1)
    for name, why in {"a.m4a": "not WAV", "b.wav": "less than", "c.wav": "256 MiB"}.items():
        with pytest.raises(InputError, match=f"{name} .*{why}"):
            survey_audio(tmp_path / name)
    soundfile.write(tmp_path / "d.wav", tone(1, 8000), 8000)
    found = survey_audio(tmp_path / "d.wav")
    monkeypatch.setattr(files, "MAX_HELD_BYTES", 50_000)
    with pytest.raises(InputError, match=r"d\.wav would take more"):
        Audio.of_files(found * 2)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_speech_follows_from_the_seed():
    first, again, other = (samples(Audio.spoken(3, seed).pcm(0, 3, 0)) for seed in (1, 1, 2))
    assert first.std() > 500
    assert (first == again).all()
    assert (first != other).any()


def test_without_espeak_the_ways_out_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"--audio FOLDER.*install espeak-ng"):
        Audio.spoken(3, 0)
