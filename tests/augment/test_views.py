"""Each operation against Pillow, on which Dassl's transforms are built."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_sample_image
from support import config

from semalign.augment import colour, geometry
from semalign.augment.views import View
from semalign.config.keys import TRANSFORMS
from semalign.methods.semalign.restyle import Restyle, phase_only, reduce_texture, swap_amplitude

PHOTOS = [Image.fromarray(load_sample_image(name)).resize((72, 56)) for name in ("china.jpg", "flower.jpg")]
PHOTOS += [PHOTOS[0].point(lambda level: 90 + level // 4), Image.new("RGB", (72, 56), (7, 130, 255))]
OPTIONS = config("").INPUT


def as_batch(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def affine(*matrix):
    return lambda image: image.transform(image.size, Image.Transform.AFFINE, matrix)


FACTORS, SHIFTS = [0.05, 0.37, 0.62, 0.95], [-0.3, 0.113, 0.27, -0.052]


@pytest.mark.parametrize(
    ("ours", "pillows", "amounts"),
    [
        (colour.equalize, lambda image, _: ImageOps.equalize(image), FACTORS),
        (colour.posterize, lambda image, v: ImageOps.posterize(image, int(v)), [4.0, 5.5, 6.2, 7.99]),
        (colour.solarize, ImageOps.solarize, [0.0, 100.5, 128.0, 255.5]),
    ],
)
def test_colour_operations_that_equal_pillows(ours, pillows, amounts):
    expected = as_batch([pillows(*pair) for pair in zip(PHOTOS, amounts, strict=True)])
    assert torch.equal(ours(as_batch(PHOTOS), torch.tensor(amounts)), expected)


@pytest.mark.parametrize(
    ("ours", "enhancer"),
    [
        (colour.brightness, ImageEnhance.Brightness),
        (colour.colour, ImageEnhance.Color),
        (colour.contrast, ImageEnhance.Contrast),
        (colour.sharpness, ImageEnhance.Sharpness),
    ],
)
def test_enhancements_are_pillows_blends_rounded_down(ours, enhancer):
    """Pillow rounds down until 13.0, and to the nearest level from 13.1. Ours must not depend on which is installed."""
    images, factors, enhancers = as_batch(PHOTOS), torch.tensor(FACTORS), [enhancer(image) for image in PHOTOS]
    enhanced = ours(images, factors).int()
    pillows = as_batch([each.enhance(factor) for each, factor in zip(enhancers, FACTORS, strict=True)])
    assert (enhanced - pillows).abs().max() <= 1
    degenerate = as_batch([each.degenerate for each in enhancers]).float()
    rounded_down = (degenerate + factors.view(-1, 1, 1, 1) * (images - degenerate)).floor()
    assert (enhanced - rounded_down).abs().mean() < 0.01


@pytest.mark.parametrize(
    ("ours", "pillows", "amounts"),
    [
        (geometry.rotation, lambda image, v: image.rotate(v), [-30, 11.3, 27.1, -4.4]),
        (geometry.shear_x, lambda image, v: affine(1, v, 0, 0, 1, 0)(image), SHIFTS),
        (geometry.shear_y, lambda image, v: affine(1, 0, 0, v, 1, 0)(image), SHIFTS),
        (geometry.translation_x, lambda image, v: affine(1, 0, v * 72, 0, 1, 0)(image), SHIFTS),
        (geometry.translation_y, lambda image, v: affine(1, 0, 0, 0, 1, v * 56)(image), SHIFTS),
    ],
)
def test_geometric_operations(ours, pillows, amounts):
    expected = as_batch([pillows(*pair) for pair in zip(PHOTOS, amounts, strict=True)])
    moved = geometry.warp(as_batch(PHOTOS), torch.from_numpy(ours(np.array(amounts), 56, 72)))
    assert (moved != expected).any(1).float().mean() < 0.002  # Pillow's positions are fixed-point


def test_autocontrast_is_pillows_but_for_its_rounding_of_whole_levels():
    images, expected = as_batch(PHOTOS), as_batch([ImageOps.autocontrast(image) for image in PHOTOS])
    low, high = images.amin((2, 3), keepdim=True).int(), images.amax((2, 3), keepdim=True).int()
    is_whole = (images - low) * 255 % (high - low).clamp(min=1) == 0
    difference = colour.autocontrast(images, None).int() - expected
    assert difference[~is_whole].unique().tolist() == [0]
    assert set(difference[is_whole].tolist()) <= {0, 1}  # older releases of Pillow can end one level too low
    assert torch.equal(colour.autocontrast(images, None)[:3].amax((2, 3)), torch.full((3, 3), 255))
    exact = (images - low) * 255 // (high - low).clamp(min=1)
    assert torch.equal(colour.autocontrast(images, None)[:3].int(), exact[:3])  # the last image is flat


def test_translation_and_flip():
    fractions = torch.tensor([0, 0.3, 0.8, 1])
    windows = [(round(9 * (1 - fraction)), round(7 * fraction)) for fraction in fractions.tolist()]
    expected = [
        image.resize((81, 63), Image.Resampling.BILINEAR).crop((left, top, left + 72, top + 56))
        for image, (left, top) in zip(PHOTOS, windows, strict=True)
    ]
    assert (
        geometry.enlarge_and_crop(as_batch(PHOTOS), fractions, 1 - fractions).int() - as_batch(expected)
    ).abs().max() <= 1
    assert torch.equal(geometry.flip(as_batch(PHOTOS)), as_batch([ImageOps.mirror(image) for image in PHOTOS]))


def test_cutout_is_clipped_at_the_border():
    images = torch.ones(2, 3, 40, 40, dtype=torch.uint8)
    expected = images.clone()
    expected[0, :, 12:28, 2:18] = expected[1, :, :11, 31:] = 0
    assert torch.equal(geometry.cutout(images, torch.tensor([20, 3]), torch.tensor([10, 39]), 16), expected)


def test_each_image_has_its_own_draws():
    copies, rng = as_batch(PHOTOS[:1] * 400), np.random.default_rng(0)
    strong = View.from_node(["randaugment_fixmatch"], OPTIONS).draw(copies, rng)
    assert len({image.numpy().tobytes() for image in strong}) > 300
    weak = View.from_node(["random_flip", "random_translation"], OPTIONS).draw(copies, rng)
    assert (weak == copies).flatten(1).all(1).float().mean() == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("size", [(8, 8), (9, 13), (32, 32)])
@pytest.mark.parametrize("level", [0, 128, 255, None])
def test_shape_and_range_are_kept_on_flat_black_and_tiny_images(size, level):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(60, 3, *size)) if level is None else np.full((60, 3, *size), level)
    images = torch.from_numpy(pixels).byte()
    for view in (View.from_node(TRANSFORMS, OPTIONS).draw(images, rng), Restyle(1 / 3, 4, size)(images, rng)):
        assert (view.shape, view.dtype) == (images.shape, torch.uint8)
    assert np.array_equal(images, pixels)
    if level is not None:  # a NaN or an overflow would show as structure
        for flat in (
            phase_only(images),
            swap_amplitude(images, images),
            reduce_texture(images),
        ):
            assert flat.max() - flat.min() <= 1


def test_phase_only_keeps_the_phase_and_flattens_the_amplitude():
    before, after = (np.fft.fft2(each.numpy()[0, 0]) for each in (as_batch(PHOTOS), phase_only(as_batch(PHOTOS))))
    assert np.cos(np.angle(before) - np.angle(after)).mean() > 0.97
    amplitudes = np.abs(after).ravel()[1:]
    assert amplitudes.std() < 0.15 * amplitudes.mean()


def test_amplitude_swap_against_numpy():
    image, donor = (np.fft.fft2(as_batch([photo]).numpy().astype(float)) for photo in PHOTOS[:2])
    expected = np.fft.ifft2(np.abs(donor) * np.exp(1j * np.angle(image))).real.clip(0, 255)
    assert np.abs(swap_amplitude(as_batch(PHOTOS[:1]), as_batch(PHOTOS[1:2])).numpy() - expected).max() < 0.6


def test_texture_reduction_smooths_but_no_colour_crosses_an_edge():
    image = torch.zeros(1, 3, 24, 24, dtype=torch.uint8)
    image[..., :12] = torch.randint(205, 245, (24, 12), generator=torch.Generator().manual_seed(0))
    reduced = reduce_texture(image)
    assert reduced[..., 12:].max() == 0
    assert reduced[..., :12].min() >= 218
    assert reduced[..., :8].float().std() < 0.6 * image[..., :8].float().std()


def test_the_bank_is_first_in_first_out_and_half_the_images_are_restyled():
    module, rng = Restyle(1 / 6, 4, (8, 8)), np.random.default_rng(0)
    for levels in ([1, 2, 3], [4, 5, 6]):
        module(torch.tensor(levels, dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 3, 8, 8), rng)
    assert sorted(module.bank[:, 0, 0, 0].tolist()) == [3, 4, 5, 6]
    images = torch.from_numpy(rng.integers(256, size=(900, 3, 8, 8))).byte()
    assert (module(images, rng) != images).flatten(1).any(1).float().mean() == pytest.approx(0.5, abs=0.06)
