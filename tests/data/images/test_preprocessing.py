"""Preprocessing, unreadable files, and the cache of decoded images."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support import ENGINES, picture, read, read_image, refusal, same_weights, train
from torchvision import transforms

from semalign.data.images.preprocessing import Preprocessing
from semalign.data.loading.cache import ImageFiles, open_cached_images


@pytest.mark.parametrize(
    ("name", "mode", "stored", "shown"),
    [
        *((f"a.{ending}", "RGB", (200, 100, 50), (200, 100, 50)) for ending in ("JPG", "jpeg", "webp", "bmp", "tif")),
        ("grey.png", "L", 90, (90, 90, 90)),
        ("palette.png", "P", (204, 102, 51), (204, 102, 51)),
        ("cmyk.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("16_bit.png", "I;16", 257 * 100, (100, 100, 100)),
        ("16_bit.tif", "I;16", 257 * 100, (100, 100, 100)),
        ("clear.png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("half.png", "LA", (0, 128), (127, 127, 127)),
    ],
)
def test_the_pixels_that_a_viewer_shows(tmp_path, name, mode, stored, shown):
    Image.new(mode, (8, 8), stored).save(tmp_path / name)
    assert np.abs(np.asarray(read_image(tmp_path / name)).astype(int) - shown).max() <= 2


def test_exif_rotation(tmp_path):
    upright, exif = picture(0, np.random.default_rng(0)).crop((0, 0, 12, 20)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), upright)


@pytest.mark.parametrize("size", [(50, 31), (31, 77), (24, 24), (10, 13)])
def test_the_centre_crop_matches_torchvision(size):
    image = picture(0, np.random.default_rng(0)).resize(size)
    expected = transforms.CenterCrop(24)(transforms.Resize(24)(image))
    assert np.array_equal(Preprocessing((24, 24), "crop").resize(image), expected)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 12000 12000 255\n")
    assert "huge.ppm: it is past the limit of 120,000,000 pixels" in refusal(read_image, tmp_path / "huge.ppm")


@pytest.mark.parametrize("engine", ENGINES)
def test_unreadable_files_are_listed_at_once_or_skipped_and_recorded(own_images, tmp_path, engine):
    (own_images / "a/cat/0.png").write_bytes(b"")
    (own_images / "d/dog/1.png").write_bytes((own_images / "d/dog/1.png").read_bytes()[:300])
    for _ in ("cold cache", "warm cache"):
        message = refusal(train, own_images, tmp_path / "run", engine=engine)
        assert all(part in message for part in ("a/cat/0.png", "d/dog/1.png", "SKIP_UNREADABLE"))
    result = train(own_images, tmp_path / "run", {"DATASET.SKIP_UNREADABLE": True}, engine=engine)
    assert result["skipped"] == ["a/cat/0.png", "d/dog/1.png"]


def files_in(folder):
    return ImageFiles(read(folder), [f"a/cat/{number}.png" for number in range(6)], Preprocessing((8, 8)), 2)


def test_a_replaced_image_leaves_no_stale_pixels(own_images):
    path = own_images / "a/cat/0.png"
    Image.new("RGB", (8, 8), "black").save(path, "BMP")
    stamp = path.stat()
    assert open_cached_images(files_in(own_images), True)[0][0].max() == 0
    Image.new("RGB", (8, 8), "white").save(path, "BMP")
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert open_cached_images(files_in(own_images), True)[0][0].min() == 255


def test_of_runs_that_start_together_one_builds_the_cache(own_images, said):
    with ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(lambda _: open_cached_images(files_in(own_images), "auto")[0], range(4)))
    assert said().count("Decoding") == 1
    assert all(np.array_equal(each, files_in(own_images)[range(6)]) for each in rows)


@pytest.mark.slow
def test_without_room_for_the_cache_training_streams_and_says_so(own_images, tmp_path, monkeypatch, said):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        train(own_images, tmp_path / "streamed")
    assert "Streaming" in said()
    train(own_images, tmp_path / "cached")
    assert same_weights(tmp_path / "streamed", tmp_path / "cached")


@pytest.mark.slow
def test_a_moved_dataset_is_the_same_run(own_images, tmp_path, said):
    train(own_images, tmp_path / "run")
    before = torch.load(tmp_path / "run/checkpoint.pt")["epoch"]
    train(own_images.rename(tmp_path / "moved"), tmp_path / "run")
    assert f"Resuming from epoch {before}" in said()
