import io
import pickle
from base64 import b64decode

import numpy as np
import pytest
from PIL import Image, ImageOps

from replayer.core.errors import InputError
from replayer.media import files
from replayer.media.images import MAX_FILE_BYTES, Images, survey_images

SERIALS = sorted({*range(17), *(2**bit for bit in range(65)), 2**64 - 1})


def sent(images, serial=0, picture=0):
    kind, data = b"".join(images.data_url(picture, serial)).split(b";base64,")
    data = b64decode(data, validate=True)
    Image.open(io.BytesIO(data)).verify()
    assert kind.decode() == f"data:{Image.open(io.BytesIO(data)).get_format_mimetype()}"
    return data


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(np.int16)


def photo(size=(200, 120)):
    return Image.open(io.BytesIO(sent(Images.generated([size], 1))))


def assert_fresh(images):
    assert len({hash(pixels(sent(images, serial)).tobytes()) for serial in SERIALS}) == len(SERIALS)


@pytest.mark.parametrize("size", [(3, 1), (1, 70), (16, 16), (272, 16), (17, 300), (99, 67), (900, 9), (70, 4000)])
def test_serials_differ_in_pixels_at_any_size(size):
    images = Images.generated([size], 0)
    assert pixels(sent(images)).shape == (size[1], size[0], 3)
    assert_fresh(images)


def test_generated_pictures_weigh_as_photos_do_and_follow_from_the_seed():
    sizes = [(640, 480), (640, 480), (1030, 770)]
    images = Images.generated(sizes, 3)
    assert all(2 < 8 * len(sent(images, 5, i)) / (w * h) < 3 for i, (w, h) in enumerate(sizes))
    assert sent(images, 5) == sent(pickle.loads(pickle.dumps(Images.generated(sizes, 3))), 5)
    assert len({sent(images), sent(images, picture=1), sent(Images.generated(sizes, 4))}) == 3
    assert np.abs(pixels(sent(images, 0, 2)) - pixels(sent(images, 2**64 - 1, 2))).max() <= 6
    assert images.data_url(0, 1)[-1].obj is images.data_url(0, 2)[-1].obj


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("colour", ["white", "black", "red", "blue", "checks"])
def test_saturated_pictures_still_differ(tmp_path, name, colour):
    checks = Image.fromarray(np.indices((80, 80)).sum(axis=0) % 2 > 0)
    (checks if colour == "checks" else Image.new("RGB", (80, 80), colour)).save(tmp_path / name, quality=5)
    assert_fresh(Images.of_files(survey_images(tmp_path)))


@pytest.mark.parametrize(("name", "quality"), [("a.jpg", 60), ("a.jpg", 95), ("a.png", 0)])
def test_a_file_keeps_its_format_and_about_its_size(tmp_path, name, quality):
    photo((650, 490)).save(path := tmp_path / name, quality=quality)
    data = sent(Images.of_files(survey_images(path)), 77)
    assert data[:3] == path.read_bytes()[:3]
    assert len(data) == pytest.approx(path.stat().st_size, rel=0.15)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.jpg", "CMYK"), ("a.JPG", "L"), ("a.png", "P"), ("a.png", "1"), ("a.png", "RGBA"), ("a.tif", "RGB")],
)
def test_rotated_files_of_any_mode_look_as_they_did(tmp_path, name, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo().convert(mode).save(path := tmp_path / name, exif=exif, comment="private")
    (file,) = survey_images(tmp_path)
    assert file == (path, 120, 200)
    data = sent(Images.of_files([file]), 12345)
    assert np.abs(pixels(data) - np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))).mean() < 3
    assert b"private" not in data


def test_deep_transparent_and_animated_files(tmp_path):
    Image.fromarray(np.full((90, 90), 0x8000, np.uint16)).save(tmp_path / "a.png")
    Image.new("RGBA", (90, 90)).save(tmp_path / "b.png")
    first, second = Image.new("L", (90, 90), 40), Image.new("L", (90, 90), 200)
    first.save(tmp_path / "c.gif", save_all=True, append_images=[second])
    images = Images.of_files(survey_images(tmp_path))
    assert [pixels(sent(images, 9, i)).mean() for i in range(3)] == pytest.approx([128, 255, 40], abs=1)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.gif", "a.bmp"])
def test_a_truncated_file_is_refused_by_name(tmp_path, name):
    photo().save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        survey_images(tmp_path)


def test_unsupported_empty_and_huge_files_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        survey_images(tmp_path)
    (tmp_path / "a.svg").write_text("<svg/>")
    (tmp_path / "b.png").touch()
    Image.new("1", (9000, 9000)).save(tmp_path / "c.png")
    with (tmp_path / "d.jpg").open("wb") as file:
        file.truncate(2 * MAX_FILE_BYTES)
    for name, why in {"a.svg": "formats", "b.png": "empty", "c.png": "9000x9000", "d.jpg": "128 MiB"}.items():
        with pytest.raises(InputError, match=f"{name} .*{why}"):
            survey_images(tmp_path / name)


def test_memory_is_bounded(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="256 MiB"):
        Images.generated([(4000, 3000)] * 100, 0)
    photo().save(tmp_path / "a.png")
    found = survey_images(tmp_path)
    monkeypatch.setattr(files, "MAX_HELD_BYTES", 1000)
    for attempt in (lambda: survey_images(tmp_path), lambda: Images.of_files(found)):
        with pytest.raises(InputError, match=r"a\.png would take more"):
            attempt()
