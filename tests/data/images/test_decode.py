"""Awkward image files, and those of more than 8 bits."""

import itertools
import shutil
import struct
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image, ImageCms, PngImagePlugin
from support import FIXTURES, OWN, TINY, config, read, read_image, refusal, run, share_right, train

import semalign
from semalign.data.images.bit_depth import common_range, robust_range
from semalign.data.images.preprocessing import Preprocessing
from semalign.data.loading.cache import ImageFiles
from semalign.data.registry import read_dataset

RAMP = np.linspace(0, 1, 32 * 48).reshape(32, 48)
GREY = (255 * RAMP).round().astype(np.uint8)
COLOUR = np.dstack([GREY, GREY // 2, 255 - GREY])
GREY_16, COLOUR_16 = (257 * each.astype(np.uint16) for each in (GREY, COLOUR))
ON_WHITE = np.where(GREY == 0, 255, GREY)


def with_text(path):
    text = PngImagePlugin.PngInfo()
    text.add_text("XML:com.adobe.xmp", " " * 2_000_000, zip=True)
    Image.fromarray(COLOUR).save(path, pnginfo=text)


def with_odd_exif(path):
    """Turned a quarter, with a resolution that is text where a fraction belongs."""
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    Image.fromarray(np.rot90(COLOUR)).save(path, quality=95, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)


def with_linear_profile(path):
    linear = imagecodecs.cms_profile("gray", gamma=1.0)
    light = np.where(RAMP > 0.04045, ((RAMP + 0.055) / 1.055) ** 2.4, RAMP / 12.92)
    Image.fromarray((255 * light).round().astype(np.uint8)).save(path, icc_profile=linear)


def with_thumbnail(path):
    with tifffile.TiffWriter(path) as file:
        file.write(COLOUR, metadata=None)
        file.write(COLOUR[::4, ::4], subfiletype=1, metadata=None)


def tiff(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


def fixture(name):
    """pi-heif cannot encode, so the HEIC files are stored: COLOUR, and COLOUR on its side with a rotation tag."""
    return lambda path: shutil.copy(FIXTURES / "images" / name, path)


def pillow(values, **options):
    return lambda path: Image.fromarray(values).save(path, **options)


TWELVE_BITS, PLANES = (4095 * RAMP).round().astype(np.uint16), np.moveaxis(COLOUR_16, 2, 0)
FILES = {
    "phone.heic": (fixture("ramp.heic"), COLOUR),
    "turned.heic": (fixture("ramp_rotated.heic"), COLOUR),
    "web.avif": (pillow(COLOUR, quality=95), COLOUR),
    "scan.jp2": (pillow(COLOUR), COLOUR),
    "no_suffix": (pillow(COLOUR, format="PNG"), COLOUR),
    "long_text.png": (with_text, COLOUR),
    "odd_exif.jpg": (with_odd_exif, COLOUR),
    "linear.png": (with_linear_profile, GREY),
    "srgb.png": (
        pillow(COLOUR, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        COLOUR,
    ),
    "bad_profile.png": (pillow(COLOUR, icc_profile=b"nonsense"), COLOUR),
    "16_bit_clear.png": (pillow(GREY_16, transparency=0), ON_WHITE),
    "16_bit_colour.png": (lambda path: path.write_bytes(imagecodecs.png_encode(COLOUR_16)), COLOUR),
    "turned.tif": (tiff(np.rot90(GREY), extratags=[(274, "H", 1, 6)]), GREY),
    "turned_palette.tif": (
        lambda path: Image.fromarray(np.rot90(GREY)).convert("P").save(path, tiffinfo={274: 6}),
        GREY,
    ),
    "planes.tif": (tiff(PLANES, photometric="rgb", planarconfig="separate", compression="lzw"), COLOUR),
    "jpeg.tif": (tiff(COLOUR, compression="jpeg", compressionargs={"level": 98}), COLOUR),
    "white_is_zero.tif": (tiff(65535 - GREY_16, photometric="miniswhite"), GREY),
    "packed_12.tif": (tiff(TWELVE_BITS, bitspersample=12), GREY),
    "packed_4.tif": (tiff(GREY // 17, bitspersample=4), GREY // 17 * 17),
    "max_value.tif": (tiff(TWELVE_BITS, extratags=[(281, "H", 1, 4095)]), GREY),
    "bits.ome.tif": (tiff(TWELVE_BITS, metadata={"SignificantBits": 12}), GREY),
    "clear.tif": (
        tiff(np.dstack([GREY] * 3 + [255 * (GREY > 0).astype(np.uint8)]), extrasamples=["unassalpha"]),
        ON_WHITE,
    ),
    "premultiplied.tif": (tiff(np.dstack([0 * GREY, 255 - GREY]), extrasamples=["assocalpha"]), GREY),
    "channels.tif": (tiff(PLANES, imagej=True, metadata={"axes": "CYX"}), COLOUR),
    "two.ome.tif": (tiff(PLANES[:2], metadata={"axes": "CYX"}), COLOUR * [1, 1, 0]),
    "thumbnail.tif": (with_thumbnail, COLOUR),
    "float.tif": (tiff(RAMP.astype(np.float32)), GREY),
    "float_255.tif": (tiff(GREY.astype(np.float32)), GREY),
}


def distance(image, expected):
    return np.abs(np.asarray(image).astype(int) - np.atleast_3d(expected)).mean()


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_a_viewer_shows_it(tmp_path, name):
    write, expected = FILES[name]
    write(tmp_path / name)
    assert distance(read_image(tmp_path / name), expected) < 3


def test_the_sample_images_are_read_as_a_viewer_shows_them(real_data):
    files = [path for path in (real_data / "cases/images").iterdir() if path.is_file()]
    assert files
    for path in files:
        assert distance(read_image(path), Image.open(path.parent / "expected" / f"{path.stem}.png").convert("RGB")) < 3


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (tiff(PLANES, photometric="minisblack", metadata=None), "3 pages"),
        (tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}), "3 pages"),
        (pillow(GREY, save_all=True, append_images=[Image.new("L", (9, 9))]), "2 pages"),
        (tiff(np.stack([GREY] * 5), imagej=True, metadata={"axes": "CYX"}), "5 channels"),
    ],
)
def test_a_tiff_of_several_images_is_refused_by_name(tmp_path, write, cause):
    write(tmp_path / "stack.tif")
    message = refusal(read_image, tmp_path / "stack.tif")
    assert "stack.tif" in message
    assert cause in message


@pytest.mark.slow
def test_a_benchmark_is_decoded_as_dassl_does_and_a_folder_as_a_viewer_does(miniatures, images, tmp_path):
    Image.new("RGBA", (8, 8), (10, 20, 30, 0)).save(tmp_path / "clear.png")
    pacs = read_dataset(
        config(miniatures, {"DATASET.NAME": "SSDGPACS", "DATASET.TARGET_DOMAINS": "photo", "DATASET.NUM_LABELED": 21})
    )
    for dataset, seen in [(pacs, [10, 20, 30]), (read(images), [255] * 3)]:
        assert ImageFiles(dataset, [str(tmp_path / "clear.png")], Preprocessing((8, 8)))[[0]][0, 0, 0].tolist() == seen


@pytest.mark.parametrize(
    ("image_ranges", "expected"),
    [
        ([(100, 3000), (0, 900)], (0, 4095)),
        ([(0, 200)], (0, 255)),
        ([(0.0, 0.9)], (0, 1)),
        ([(0, 0.01)], (0, 1 / 64)),
        ([(-1000, 400), (-900, 1500)], (-1000, 1500)),
        ([(29000, 31000)], (29000, 31000)),
        ([(0, 4000)] * 20 + [(0, 65535)], (0, 4095)),
        ([], ()),
    ],
)
def test_the_range_of_a_set_of_images(image_ranges, expected):
    assert common_range(image_ranges) == expected


def test_a_hot_pixel_does_not_set_the_range():
    samples = TWELVE_BITS.copy()
    samples[0, 0] = 65535
    assert common_range([robust_range(samples[..., None])]) == (0, 4095)


@pytest.mark.parametrize(("kind", "white"), [(np.uint16, 4095), (np.int32, 1023), (np.float32, 255)])
@pytest.mark.slow
def test_high_bit_depth_images_are_scaled_by_the_training_range_that_the_model_stores(tmp_path, said, kind, white):
    rng, root = np.random.default_rng(0), tmp_path / "images"
    for domain, (name, level), number in itertools.product("abd", [("dim", 0.2), ("lit", 0.7)], range(8)):
        (root / domain / name).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            root / domain / name / f"{number}.tif", (white * (level + 0.2 * rng.random((16, 16)))).astype(kind)
        )
    assert train(root, tmp_path / "run", {"DATASET.TARGET_DOMAINS": "d"}, base=OWN)["accuracy"] == 100
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["INPUT"]["VALUE_RANGE"] == [0, white]
    run("export", tmp_path / "run")
    model = semalign.load(tmp_path / "run/model.safetensors")
    assert (share_right(model, root / "d"), "far outside" in said()) == (100, False)
    for name, factor in [("glaring.tif", 16), ("dark.tif", 1 / 16)]:
        tifffile.imwrite(root / "d/lit" / name, (factor * white * RAMP).astype(kind))
        model.predict(root / "d/lit" / name)
        assert f"{name} is far outside" in said()
    result = train(root, tmp_path / "run", base=OWN)
    assert result["far_outside"] == ["d/lit/dark.tif", "d/lit/glaring.tif"]


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.slow
def test_four_images_of_119_megapixels_train_under_a_cap_of_8_gb(own_images, tmp_path):
    large = Image.new("RGB", (10900, 10900), (190, 60, 60))
    large.save(own_images / "a/cat/large.jpg", quality=10)
    for number in range(3):
        (own_images / f"a/cat/large{number}.jpg").write_bytes(
            (own_images / "a/cat/large.jpg").read_bytes() + bytes(number + 1)
        )
    code = "import resource, semalign; resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9,) * 2); "
    code += f"print(semalign.train({str(own_images)!r}, {str(tmp_path / 'run')!r}, settings={TINY}).result['skipped'])"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.stdout.endswith("[]\n"), ended.stderr


@pytest.mark.parametrize("white", [3, 15, 4095])
def test_a_models_range_leaves_an_8_bit_tiff_alone(tmp_path, white):
    tifffile.imwrite(tmp_path / "plain.tif", GREY)
    assert distance(read_image(tmp_path / "plain.tif", (0, white)), GREY) == 0
