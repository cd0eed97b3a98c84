"""A cache never changes a result: not after a file changed under it, nor after damage, nor after a transient error."""

import errno
import os
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from support import OWN, config, read, refusal, save

from semalign.data import digests
from semalign.data.content_cache import ContentCache, read_checked, write_checked
from semalign.data.digests import ChangedFileError, file_digests
from semalign.data.duplicates.search import find_duplicates, signatures_of
from semalign.data.images.decode import imagecodecs, open_image
from semalign.data.images.preprocessing import Preprocessing
from semalign.data.loading import cache
from semalign.data.loading.cache import ImageFiles, _checksum, open_cached_images, training_value_range
from semalign.fitting.features import build_feature_extractor

VICTIM = "a/cat/0.png"
BY_BYTES = {"DATASET.SEPARATE_COPIES": "exact"}  # so that reading the folder caches no signatures


def noise(seed, highest=900):
    return Image.fromarray(np.random.default_rng(seed).integers(0, highest, (16, 16), np.uint16))


@pytest.fixture
def caches(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dataset(tmp_path, caches):
    """16-bit images. The victim is the brightest, so the training range depends on it."""
    for number in range(12):
        save(noise(number), tmp_path / "images/a" / ["cat", "dog"][number % 2] / f"{number}.png")
    save(noise(0, 1800), tmp_path / "images" / VICTIM)
    dataset = read(tmp_path / "images", {"DATASET.VAL_PERCENT": 0} | BY_BYTES)
    assert VICTIM in {item.path for item in dataset.train}
    return dataset


def files_of(dataset):
    return ImageFiles(dataset, sorted(dataset.digests), Preprocessing((8, 8), "whole", (0, 2047)))


def pixels(dataset, use_cache=True):
    rows, problems = open_cached_images(files_of(dataset), use_cache)
    return rows[list(range(rows.shape[0]))].tobytes(), problems.unreadable


def features(dataset, use_cache=True):
    extractor = build_feature_extractor(config(dataset.image_dir, {"DATASET.CACHE": use_cache}, base=OWN), (0, 2047))
    extractor.batch_size = 1  # so that a row does not depend on which other rows were cached
    return extractor.extract(dataset, dataset.train).numpy().tobytes(), extractor.problems.unreadable


def ranges(dataset, use_cache=True):
    return training_value_range(dataset, use_cache=use_cache)


def signatures(dataset, use_cache=True):
    paths = {digest: path for path, digest in dataset.digests.items()}
    return signatures_of(dataset.image_dir, paths, use_cache=use_cache)


every_cache = pytest.mark.parametrize("compute", [pixels, features, ranges, signatures])


@contextmanager
def failing(error, name=VICTIM):
    """Opening this one file raises the error."""
    real = Path.open

    def fail(path, *arguments, **options):
        if path.as_posix().endswith(name):
            raise error
        return real(path, *arguments, **options)

    with mock.patch.object(Path, "open", fail):
        yield


def system_error(number):
    return OSError(number, os.strerror(number))


@every_cache
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("change", ["replaced", "emptied", "removed"])
@pytest.mark.slow
def test_a_file_that_changes_after_its_digest_is_refused_and_poisons_nothing(dataset, compute, use_cache, change):
    expected, path = compute(dataset, False), dataset.image_dir / VICTIM
    original = path.read_bytes()
    {"replaced": lambda: noise(99).save(path), "emptied": lambda: path.write_bytes(b""), "removed": path.unlink}[
        change
    ]()
    assert "0.png was changed or removed" in refusal(compute, dataset, use_cache)
    path.write_bytes(original)
    assert compute(dataset) == expected


def test_a_streamed_file_that_changes_during_training_is_refused(dataset):
    rows, _ = open_cached_images(files_of(dataset), False)
    noise(99).save(dataset.image_dir / VICTIM)
    assert "was changed" in refusal(rows.__getitem__, [0])


def test_a_file_too_large_for_memory_is_refused_if_it_changes_while_it_is_decoded(dataset, monkeypatch):
    monkeypatch.setattr(digests, "_MAX_BYTES_IN_MEMORY", 0)
    path, digest = dataset.image_dir / VICTIM, dataset.digests[VICTIM]
    with open_image(path, (), digest) as decoded:
        assert decoded.image.size == (16, 16)
    with pytest.raises(ChangedFileError), open_image(path, (), digest):
        noise(99).save(path)


def test_running_again_cures_a_change_that_the_file_s_times_did_not_show(dataset, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    monkeypatch.setattr(digests, "_stamp", lambda status: "always the same=")
    read(dataset.image_dir)
    noise(99).save(dataset.image_dir / VICTIM)
    assert "was changed" in refusal(pixels, read(dataset.image_dir))
    assert pixels(read(dataset.image_dir))[1] == {}


def damaged_versions(content, rng):
    yield content[: max(0, len(content) - 700)]
    yield content[:-1]
    for length in (1, 16, 16, 200, 200, 4096):
        start = rng.choice(np.flatnonzero(np.frombuffer(content, np.uint8)))
        yield (content[:start] + bytes(length) + content[start + length :])[: len(content)]


@every_cache
@pytest.mark.slow
def test_a_cache_that_is_cut_or_partly_zeroed_is_computed_again(dataset, caches, compute):
    expected, rng = compute(dataset), np.random.default_rng(0)
    stored = {path: path.read_bytes() for path in caches.rglob("*.*") if path.suffix in (".u8", ".json", ".sqlite")}
    assert stored
    for path, content in stored.items():
        for damaged in damaged_versions(content, rng):
            path.write_bytes(damaged)
            assert compute(dataset) == expected


@every_cache
def test_what_another_release_of_pillow_decoded_is_computed_again(dataset, compute):
    decode = imagecodecs.png_decode
    with mock.patch("PIL.__version__", "1.0"), mock.patch.object(imagecodecs, "png_decode", lambda x: decode(x) // 2):
        earlier = compute(dataset)
    assert compute(dataset) == compute(dataset, use_cache=False) != earlier


def test_pixels_are_verified_once_and_again_after_any_write(dataset, caches, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    expected = pixels(dataset)
    with mock.patch.object(cache, "_checksum", wraps=_checksum) as checksum:
        assert [pixels(dataset) for _ in range(3)] == [expected] * 3
    assert checksum.call_count == 1
    (path,) = caches.rglob("*.u8")
    before = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pixels(dataset) == expected


def test_a_damaged_database_gives_no_wrong_value_and_can_be_filled_again(caches):
    rng = np.random.default_rng(0)
    values = {f"{number:032x}": rng.bytes(rng.choice([10, 700, 5000])) for number in range(40)}
    ContentCache("test", "key").write(values)
    (path,) = caches.rglob("*.sqlite")
    content = path.read_bytes()
    zeroed_headers = [content[:start] + bytes(4) + content[start + 4 :] for start in range(0, 120, 4)]
    for damaged in [*zeroed_headers, *(each for _ in range(5) for each in damaged_versions(content, rng))]:
        path.write_bytes(damaged)
        assert dict(ContentCache("test", "key").read(values)).items() <= values.items()
        ContentCache("test", "key").write(values)
        assert dict(ContentCache("test", "key").read(values)) == values


def test_a_value_under_another_key_is_not_used(caches):
    ContentCache("test", "key").write({"a": b"first", "b": b"second"})
    (path,) = caches.rglob("*.sqlite")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE entries SET entry = (SELECT entry FROM entries WHERE digest = 'b')")
    assert dict(ContentCache("test", "key").read("ab")) == {"b": b"second"}
    path.rename(path.with_stem("other"))
    assert dict(ContentCache("test", "other").read("ab")) == {}

    write_checked(caches / "first.json", {"a": 1})
    assert read_checked(caches / "first.json") == {"a": 1}
    assert read_checked((caches / "first.json").rename(caches / "second.json")) is None


def test_an_index_with_one_wrong_digit_is_not_used(dataset, caches, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    expected = file_digests(dataset.image_dir, [VICTIM])
    (index,) = caches.glob("digests*/*.json")
    assert expected[VICTIM] in index.read_text()
    index.write_text(index.read_text().replace(expected[VICTIM], expected[VICTIM][:-1] + "x"))
    assert file_digests(dataset.image_dir, [VICTIM]) == expected


@every_cache
@pytest.mark.parametrize(
    ("error", "cause"), [(MemoryError(), "memory ran out"), (system_error(errno.EMFILE), "too many files")]
)
def test_running_out_of_resources_stops_the_command_and_is_not_cached(dataset, compute, error, cause):
    with failing(error):
        assert cause in refusal(compute, dataset)
        assert cause in refusal(file_digests, dataset.image_dir, [VICTIM], use_cache=False)
    assert compute(dataset) == compute(dataset, False)


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_a_decoder_that_runs_out_of_memory_stops_the_command(dataset, error):
    with mock.patch.object(imagecodecs, "png_decode", side_effect=error):
        assert "memory ran out" in refusal(pixels, dataset)


@every_cache
@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
@pytest.mark.slow
def test_a_transient_error_is_not_cached(dataset, compute, number):
    expected = compute(dataset, False)
    with failing(system_error(number)):
        if compute is ranges:
            assert os.strerror(number) in refusal(compute, dataset)
        else:
            assert compute(dataset) != expected
    assert compute(dataset) == expected


def test_a_file_that_stays_forbidden_is_reported_each_time_without_decoding_the_others_again(dataset, said):
    with failing(system_error(errno.EACCES)):
        assert [pixels(dataset)[1] for _ in range(2)] == [{VICTIM: os.strerror(errno.EACCES)}] * 2
    assert said().count("images into the cache") == 1


def test_duplicates_that_were_found_during_a_transient_error_are_not_cached(dataset):
    Image.open(dataset.image_dir / VICTIM).save(dataset.image_dir / "a/cat/copy.tif")
    dataset = read(dataset.image_dir, BY_BYTES)
    with failing(system_error(errno.EIO)):
        assert find_duplicates(dataset.digests.values(), lambda: signatures(dataset)) == {}
    found = find_duplicates(dataset.digests.values(), lambda: signatures(dataset))
    assert found.keys() == {dataset.digests[VICTIM], dataset.digests["a/cat/copy.tif"]}
