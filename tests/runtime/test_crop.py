import cmath

import numpy as np
import pytest

from pupilmark.geometry.crop import Crop, get_crop_template
from pupilmark.geometry.points import is_inside_image
from pupilmark.geometry.schema import LANDMARK_INDEX, NAMES
from pupilmark.imaging.pyramid import ImagePyramid
from pupilmark.imaging.thumbnail import Thumbnail, extract_subsampled

SEEDS = range(25)


def sample_crop(rng):
    return Crop(complex(*rng.uniform(500, 700, 2)), cmath.rect(rng.uniform(60, 700), rng.uniform(-3, 3)))


@pytest.mark.parametrize("skip_rows", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_extracted_pixels_match_the_coordinate_transform(seed, skip_rows):
    rng = np.random.default_rng(seed)
    crop, expected = sample_crop(rng), complex(*rng.uniform(30, 66, 2))
    center, sigma = crop.to_image(np.array(expected), 96), abs(crop.side) / 30
    y, x = np.ogrid[:1201, :1203]
    blob = np.exp(-((x - center.real) ** 2) / (2 * sigma**2)) * np.exp(-((y - center.imag) ** 2) / (2 * sigma**2))
    pixels = crop.extract((255 * blob).round().astype(np.uint8), 96, skip_rows=skip_rows).astype(float)
    centroid = (pixels * (np.arange(96) + 1j * np.arange(96)[:, None])).sum() / pixels.sum()
    assert abs(centroid - expected) < 0.05


@pytest.mark.parametrize("seed", SEEDS)
def test_from_image_inverts_to_image(seed):
    rng = np.random.default_rng(seed)
    crop, point = sample_crop(rng), complex(*rng.uniform(30, 66, 2))
    assert crop.from_image(crop.to_image(point, 96), 96) == pytest.approx(point)


@pytest.mark.parametrize("seed", SEEDS)
def test_affine_matrix_matches_to_image(seed):
    rng = np.random.default_rng(seed)
    crop, (x, y) = sample_crop(rng), rng.uniform(30, 66, 2)
    assert complex(*crop.get_affine_matrix(96) @ (x, y, 1)) == pytest.approx(crop.to_image(complex(x, y), 96))


@pytest.mark.parametrize("seed", SEEDS)
def test_crop_is_recovered_from_all_landmarks(seed):
    crop = sample_crop(np.random.default_rng(seed))
    assert Crop.from_landmarks(crop.center + crop.side * get_crop_template()).get_distance(crop) < 1e-9


@pytest.mark.parametrize("seed", SEEDS)
def test_crop_is_recovered_from_two_or_more_landmarks(seed):
    rng = np.random.default_rng(seed)
    crop = sample_crop(rng)
    points = crop.center + crop.side * get_crop_template()
    points[rng.permutation(17)[: rng.integers(16)]] = np.nan
    assert Crop.from_partial_landmarks(points).get_distance(crop) < 1e-9


def test_large_crop_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (1000, 500))
    assert np.ptp(Crop(500 + 500j, 777).extract(stripes, 96)) <= 2


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (500, 3, 3)])
@pytest.mark.parametrize("crop", [Crop(0, 5000), Crop(-900 - 900j, 50), Crop(9000 + 2j, 400j)])
def test_border_is_replicated_outside_the_image(shape, crop):
    assert (crop.extract(np.full(shape, 77, np.uint8), 32) == 77).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_crop_keeps_size_and_roll_in_profile(seed):
    rng = np.random.default_rng(seed)
    crop, yaw = sample_crop(rng), np.radians(rng.uniform(-85, 85))
    depth = np.where(np.arange(len(NAMES)) == LANDMARK_INDEX["nose_tip"], 0.2, 0)
    yawed = get_crop_template().real * np.cos(yaw) + depth * np.sin(yaw) + 1j * get_crop_template().imag
    assert abs(Crop.from_landmarks(crop.center + crop.side * yawed).side / crop.side - 1) < 0.1


@pytest.mark.parametrize("seed", range(8))
def test_pyramid_extraction_matches_direct_extraction(seed):
    rng = np.random.default_rng(seed)
    image, crop = rng.integers(256, size=(701, 903, 3), dtype=np.uint8), sample_crop(rng)
    assert np.abs(ImagePyramid(image).extract(crop, 96) - crop.extract(image, 96).astype(int)).max() <= 1


@pytest.mark.parametrize("tile", [Crop(959.5 + 539.5j, 1920), Crop(700 + 383.5j, 768), Crop(-90 + 1000j, 900)])
def test_subsampled_tile_matches_direct_extraction(tile):
    y, x = np.ogrid[:1080, :1920]
    frame = (127 + 60 * np.sin(x / 40) + 60 * np.sin(y / 40)).astype(np.uint8)
    subsampled = extract_subsampled(frame, Thumbnail.from_frame(frame), tile, 160)
    inside_mask = is_inside_image(tile.to_image(np.arange(160) + 1j * np.arange(160)[:, None], 160), frame.shape)
    assert np.abs(subsampled - tile.extract(frame, 160).astype(int))[inside_mask].mean() < 0.7
