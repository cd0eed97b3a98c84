"""Near-duplicates of an image are found in any format, size and compression, and distinct images stay distinct."""

import io
import itertools
from unittest import mock

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from support import FIXTURES, make_oblongs, picture

from semalign.data.digests import file_digests
from semalign.data.duplicates import search
from semalign.data.duplicates.comparison import Comparison, pairs_within
from semalign.data.duplicates.search import find_duplicates, match_duplicates, signatures_of
from semalign.data.duplicates.signatures import SIGNATURE_BYTES, SIGNATURE_VERSION, signature_of, unpack
from semalign.data.images.decode import FullPrecisionImage

Filter = Image.Resampling


@pytest.fixture(autouse=True)
def caches(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SEMALIGN_CACHE", str(folder))
    return folder


def scene(seed, size=(200, 150)):
    """Smooth colours with a fine grain, as in a photograph."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(20, 235, (9, 12, 3), np.uint8)).resize(size, Filter.BICUBIC)
    return Image.fromarray((smooth + rng.normal(0, 4, (size[1], size[0], 1))).clip(0, 255).astype(np.uint8))


def compressed(image, kind, quality):
    image.save(file := io.BytesIO(), kind, quality=quality)
    return Image.open(file)


def scaled(image, factor, method):
    return image.resize((round(image.width * factor), round(image.height * factor)), method)


def signature(image):
    return signature_of(FullPrecisionImage(np.asarray(image.convert("RGB")), 0, 255, (image.height, image.width)))


def signatures_in(folder):
    """By file name."""
    digests = file_digests(folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*.*")])
    known = signatures_of(folder, {digest: path for path, digest in digests.items()})
    return {path: known[digest] for path, digest in digests.items() if digest in known}


def clusters_of(signatures):
    found = find_duplicates(signatures, lambda: signatures, use_cache=False)
    return sorted(sorted(name for name in found if found[name] == smallest) for smallest in set(found.values()))


DUPLICATES = {
    "JPEG 75": lambda image: compressed(image, "JPEG", 75),
    "WebP 80": lambda image: compressed(image, "WEBP", 80),
    "doubled": lambda image: scaled(image, 2, Filter.BICUBIC),
    "tripled, nearest": lambda image: scaled(image, 3, Filter.NEAREST),
    "squashed": lambda image: image.resize((224, 224), Filter.BILINEAR),
    "three quarters": lambda image: scaled(image, 0.75, Filter.LANCZOS),
    "halved": lambda image: scaled(image, 0.5, Filter.BILINEAR),
}
HARSH_DUPLICATES = {
    "JPEG 50": lambda image: compressed(image, "JPEG", 50),
    "WebP 50": lambda image: compressed(image, "WEBP", 50),
    "halved, nearest": lambda image: scaled(image, 0.5, Filter.NEAREST),
    "a third": lambda image: scaled(image, 1 / 3, Filter.BICUBIC),
    "halved, JPEG 50": lambda image: compressed(scaled(image, 0.5, Filter.BOX), "JPEG", 50),
}


@pytest.mark.parametrize("kind", DUPLICATES | HARSH_DUPLICATES)
@pytest.mark.slow
def test_a_duplicate_matches_its_original_and_no_other(kind):
    originals = {str(seed): scene(seed) for seed in range(8)}
    known = {name: signature(image) for name, image in originals.items()}
    new = {name: signature((DUPLICATES | HARSH_DUPLICATES)[kind](image)) for name, image in originals.items()}
    assert match_duplicates(new, known) == match_duplicates(known, new) == {name: [name] for name in originals}


def test_the_tests_own_images_are_distinct_and_their_duplicates_match(tmp_path):
    rng = np.random.default_rng(0)
    originals = [picture(number, rng) for number in range(150)]
    originals += [Image.open(path).copy() for path in sorted(make_oblongs(tmp_path).rglob("*.png"))]
    ramp = np.linspace(30, 220, 16)[None, :, None]
    originals += [Image.fromarray((ramp + rng.integers(-30, 30, (16, 16, 3))).astype(np.uint8)) for _ in range(100)]
    known = {str(number): signature(image) for number, image in enumerate(originals)}
    assert clusters_of(known) == []
    for kind, duplicate_of in DUPLICATES.items():
        new = {name: signature(duplicate_of(originals[int(name)])) for name in list(known)[::10]}
        assert match_duplicates(new, known) == {name: [name] for name in new}, kind


def test_format_metadata_and_orientation_do_not_matter(tmp_path):
    image, text, exif = scene(0).convert("L"), PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("Comment", "saved again")
    image.save(tmp_path / "text.png", pnginfo=text)
    for suffix in ("png", "bmp", "tif", "gif"):
        image.save(tmp_path / f"plain.{suffix}")
    Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    tifffile.imwrite(tmp_path / "float.tif", np.asarray(image, np.float32) / 255)
    tifffile.imwrite(tmp_path / "inverted.tif", 65535 - np.asarray(image, np.uint16) * 257, photometric="miniswhite")
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif)
    Image.merge("LA", [Image.new("L", image.size), ImageOps.invert(image)]).save(tmp_path / "ink on clear.png")
    same = sorted(path.name for path in tmp_path.iterdir())
    ImageOps.mirror(image).save(tmp_path / "mirrored.png")
    assert clusters_of(signatures_in(tmp_path)) == [same]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_16_bit_image_is_turned_upright_as_an_8_bit_one_is(tmp_path, orientation):
    image, exif = scene(0).convert("L"), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "8.png", exif=exif)
    Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(tmp_path / "16.png", exif=exif)
    assert clusters_of(signatures_in(tmp_path)) == [["16.png", "8.png"]]


@pytest.mark.parametrize("size", [(1600, 1600), (1601, 403)])
@pytest.mark.slow
def test_a_large_photograph_matches_although_it_is_reduced_first(tmp_path, size):
    scene(0, size).save(tmp_path / "large.jpg")
    Image.open(tmp_path / "large.jpg").save(tmp_path / "large.bmp")
    scaled(Image.open(tmp_path / "large.jpg"), 0.2, Filter.BICUBIC).save(tmp_path / "small.png")
    assert clusters_of(signatures_in(tmp_path)) == [["large.bmp", "large.jpg", "small.png"]]


@pytest.mark.parametrize(("kind", "offset", "unit"), [(np.uint16, 30000, 0.2), (np.float32, 0.5, 1e-5)])
def test_faint_high_bit_depth_images_stay_distinct(tmp_path, kind, offset, unit):
    """They share most of their pattern, and all of them show as one flat grey in 8 bits."""
    for seed in range(1, 5):
        pattern = 0.9 * np.asarray(scene(0).convert("F")) + 0.1 * np.asarray(scene(seed).convert("F"))
        tifffile.imwrite(tmp_path / f"{seed}.tif", (offset + unit * pattern).astype(kind))
    halved = scaled(Image.fromarray(tifffile.imread(tmp_path / "1.tif")), 0.5, Filter.BILINEAR)
    tifffile.imwrite(tmp_path / "halved.tif", np.asarray(halved))
    assert clusters_of(signatures_in(tmp_path)) == [["1.tif", "halved.tif"]]


@pytest.mark.parametrize("missing", [np.nan, np.inf, np.finfo(np.float32).min])
def test_float_images_with_missing_values_stay_distinct(tmp_path, missing):
    for name, seed in [("a", 0), ("b", 1), ("copy of a", 0)]:
        values = np.asarray(scene(seed).convert("F")) / 255
        values[:20] = missing
        tifffile.imwrite(tmp_path / f"{name}.tif", values, description=name)
    assert clusters_of(signatures_in(tmp_path)) == [["a.tif", "copy of a.tif"]]


def test_flat_images_match_only_in_the_same_colour():
    colours = [(0, 0, 0), (1, 0, 0), (0, 0, 1), (128, 128, 128), (129, 129, 129), (128, 128, 129), (255, 255, 255)]
    small, large = (
        {str(each): signature(Image.new("RGB", (side, side), each)) for each in colours} for side in (1, 50)
    )
    assert clusters_of(large) == []
    assert match_duplicates(small, large) == {name: [name] for name in small}


def test_images_of_one_scene_with_a_small_defect_stay_distinct():
    versions = {"sound": signature(scene(0))}
    for left, top in itertools.product(range(10, 190, 30), range(10, 140, 30)):
        image, box = scene(0), (left, top, left + 5, top + 5)
        image.paste(image.crop(box).point(lambda value: value - 60), box)
        versions[f"{left} {top}"] = signature(image)
    assert clusters_of(versions) == []


@pytest.fixture(scope="module")
def borderline():
    """Blends in steps so small that neighbours match and distant ones do not, in several sizes."""
    rng, signatures = np.random.default_rng(0), {}
    for number in range(120):
        blend = Image.blend(scene(number % 2, (64, 48)), scene(2, (64, 48)), rng.random())
        signatures[f"{number:03}"] = signature(scaled(blend, rng.choice([1, 1, 0.5, 2]), Filter.BILINEAR))
    return signatures


@pytest.mark.slow
def test_the_search_finds_exactly_what_the_pairwise_rule_joins(borderline, monkeypatch):
    monkeypatch.setattr("semalign.data.duplicates.comparison._MAX_LEAF_POINTS", 8)
    monkeypatch.setattr(search, "_FIRST_SAMPLE_PAIRS", 2)
    names, count = list(borderline), len(borderline)
    firsts, seconds = np.divmod(np.arange(count**2), count)
    same = Comparison(list(borderline.values())).are_duplicates(firsts, seconds).reshape(count, count)
    assert np.array_equal(same, same.T) and count < same.sum() < count**2 / 4
    assert match_duplicates(borderline, borderline) == {
        names[row]: list(np.array(names)[same[row]]) for row in range(count)
    }
    assert np.array_equal(same.ravel(), Comparison(list(borderline.values()))._compare(firsts, seconds))  # no shortcut
    for first, second in np.argwhere(same)[::10]:  # the answer for a pair does not depend on the other images
        assert match_duplicates({"new": borderline[names[first]]}, {"known": borderline[names[second]]})

    connected = np.linalg.matrix_power(same, count)
    expected = {names[row]: names[connected[row].argmax()] for row in range(count) if same[row].sum() > 1}
    for order in (names, names[::-1], names):
        assert find_duplicates(order, lambda: borderline, use_cache=order is names) == expected


def test_the_radius_search_misses_no_point():
    rng = np.random.default_rng(0)
    queries, points, radii = rng.normal(200, 1, (300, 10)), rng.normal(200, 1, (1500, 10)), rng.uniform(0, 3, 300)
    found = {pair for rows in pairs_within(queries, radii, points) for pair in zip(*rows, strict=True)}
    ratios = np.linalg.norm(queries[:, None] - points, axis=2) / radii[:, None]
    assert set() < set(map(tuple, np.argwhere(ratios <= 1))) <= found <= set(map(tuple, np.argwhere(ratios <= 1.01)))


def test_many_duplicates_of_one_image_are_not_compared_pair_by_pair():
    rng, pixels = np.random.default_rng(0), np.asarray(scene(0, (32, 32))).clip(0, 254)
    copies = [Image.fromarray(pixels + rng.integers(0, 2, pixels.shape, np.uint8)) for _ in range(1000)]
    signatures = {f"{number:04}": signature(image) for number, image in enumerate(copies)}
    with mock.patch.object(Comparison, "are_duplicates", autospec=True, side_effect=Comparison.are_duplicates) as spy:
        assert find_duplicates(signatures, lambda: signatures) == dict.fromkeys(signatures, "0000")
    assert sum(len(call.args[1]) for call in spy.call_args_list) < 20 * len(copies)


def test_a_warm_start_needs_no_signatures_even_beside_a_damaged_file(tmp_path):
    for name in ("a.png", "a.bmp"):
        scene(0).save(tmp_path / name)
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:300])
    digests = file_digests(tmp_path, ["a.png", "a.bmp", "cut.png", "missing.png"])
    paths, pair = {digest: path for path, digest in digests.items()}, [digests["a.png"], digests["a.bmp"]]
    signatures = mock.Mock(side_effect=lambda: signatures_of(tmp_path, paths))
    for _ in range(2):
        assert find_duplicates(paths, signatures) == dict.fromkeys(pair, min(pair))
    assert signatures.call_count == 1
    assert signatures_of(tmp_path / "gone", {digest: paths[digest] for digest in pair}).keys() == set(pair)


def test_only_the_most_recent_results_stay_cached(borderline, caches, monkeypatch):
    monkeypatch.setattr(search, "_MAX_CACHED_RESULTS", 3)
    for count in range(6):
        find_duplicates(list(borderline)[:count], lambda: borderline)
    assert len(list(caches.glob("duplicates*/*.json"))) == 3


def test_no_images_have_no_duplicates(borderline):
    assert (
        find_duplicates([], dict)
        == match_duplicates({}, borderline)
        == match_duplicates(borderline, {})
        == match_duplicates({}, {})
        == {}
    )


def test_a_signature_that_a_run_has_stored_keeps_its_meaning(tmp_path):
    """If this fails, raise SIGNATURE_VERSION: run folders hold signatures of the old kind."""
    rows, columns = np.mgrid[:60, :90]
    pixels = np.stack([2 * columns + rows, rows * columns % 251, 255 * (rows // 20 == columns // 20)], axis=2)
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "pattern.png")
    stored = bytes.fromhex((FIXTURES / f"signature_v{SIGNATURE_VERSION}.txt").read_text())
    (today,) = signatures_in(tmp_path).values()
    assert len(today) == len(stored) == SIGNATURE_BYTES
    old, new = unpack([stored]), unpack([today])
    for name in old.dtype.names:  # another processor may round a byte of a thumbnail the other way
        np.testing.assert_allclose(new[name], old[name], rtol=1e-5, atol=int(old[name].dtype == np.uint8))
    assert match_duplicates({"today": today}, {"stored": stored}) == {"today": ["stored"]}


@pytest.mark.parametrize("name", ["digits/mnist", "digits/mnist_m", "digits/svhn", "digits/usps", "blood", "steel"])
def test_under_one_real_image_in_200_is_joined(real_data, name):
    signatures = signatures_in(real_data / name)
    assert len(signatures) > 400
    joined = [
        paths for paths in clusters_of(signatures) if len({(real_data / name / p).read_bytes() for p in paths}) > 1
    ]
    assert sum(map(len, joined)) < len(signatures) / 200


def test_office_31_joins_only_images_of_one_domain_and_class(real_data):
    """Amazon's shop shows some products more than once, so these are true duplicates."""
    by_signature = {each: path for path, each in signatures_in(real_data / "office31").items()}
    joined = clusters_of({path: each for each, path in by_signature.items()})
    assert all(len({path.rpartition("/")[0] for path in paths}) == 1 for paths in joined)
    assert 0 < sum(len(paths) - 1 for paths in joined) < len(by_signature) / 200


@pytest.mark.parametrize("name", ["pacs/images/photo", "pacs/images/sketch", "office31", "blood", "steel"])
def test_duplicates_of_real_images_are_found(real_data, name):
    paths = np.random.default_rng(0).choice(sorted((real_data / name).rglob("*.*")), 20, replace=False)
    originals = {str(path): Image.open(path).convert("RGB") for path in paths}
    known = {path: signature(image) for path, image in originals.items()}
    for kind, duplicate_of in (DUPLICATES | HARSH_DUPLICATES).items():
        found = match_duplicates({path: signature(duplicate_of(image)) for path, image in originals.items()}, known)
        assert sum(path in found.get(path, []) for path in known) >= (20 if kind in DUPLICATES else 15), kind
