"""Resolution of the image names in label files."""

import cProfile
import pstats
from collections import defaultdict
from pathlib import Path

import pytest

from pupilmark import PupilmarkError
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference

ROOT = Path("/home/ann/faces")


def find_images(label_files, names, images):
    """Resolve `names` for the first of `label_files`. Each argument is a list of paths separated by spaces."""
    label_paths = [ROOT / name for name in label_files.split()]
    index = ImageIndex(ROOT, [ROOT / name for name in images.split()], label_paths)
    found = index.find_images(label_paths[0], [ImageReference(name) for name in names.split()])
    return " ".join(str(image.relative_to(ROOT)) if image else "-" for image in found)


@pytest.mark.parametrize(
    ("label_files", "names", "images", "expected"),
    [
        ("a/labels.csv", "1.jpg", "a/1.jpg b/1.jpg", "a/1.jpg"),
        ("labels.csv", "A\\1.PNG", "a/1.jpg b/1.jpg", "a/1.jpg"),
        ("labels.csv", "1.png", "1.jpg 1.png", "1.png"),
        ("labels.csv", "Ann/1.jpg", "ann/1.jpg Ann/1.jpg", "Ann/1.jpg"),
        ("labels.csv", "Jos\u00e9.jpg", "Jose\u0301.jpg", "Jose\u0301.jpg"),
        ("labels.csv", "1.jpg", "images/1.jpg marked/1.jpg", "images/1.jpg"),
        ("labels.csv", "x.jpg y.jpg", "ann/x.jpg ben/y.jpg", "ann/x.jpg ben/y.jpg"),
        ("labels.csv", "faces/a/1.jpg", "a/1.jpg", "a/1.jpg"),
        ("a/labels.csv", "a/1.jpg b/1.jpg", "a/1.jpg b/1.jpg", "a/1.jpg b/1.jpg"),
        ("a/labels.csv", "../b/1.jpg", "a/1.jpg b/1.jpg", "b/1.jpg"),
        ("annotations/a.json", "1.jpg", "batch/1.jpg", "batch/1.jpg"),
        ("export/a.json", "1.jpg", "images/1.jpg", "images/1.jpg"),
        (
            "annotations/person_keypoints_Train.json",
            "1.jpg",
            "images/Test/1.jpg images/Train/1.jpg",
            "images/Train/1.jpg",
        ),
        ("annotations/a.json annotations/b.json", "1.jpg", "a/images/1.jpg b/images/1.jpg", "a/images/1.jpg"),
        (
            "muct-landmarks/muct.csv",
            "a.jpg b.jpg",
            "a-jpg/jpg/a.jpg b-jpg/jpg/b.jpg",
            "a-jpg/jpg/a.jpg b-jpg/jpg/b.jpg",
        ),
        ("WFLW_annotations/train_test/list.txt", "e/1.jpg", "WFLW_images/e/1.jpg", "WFLW_images/e/1.jpg"),
        ("labels.csv", "C:\\Users\\me\\set\\a\\1.jpg /mnt/b/1.jpg", "a/1.jpg b/1.jpg", "a/1.jpg b/1.jpg"),
        ("labels.csv", "/mnt/faces/1.jpg", "1.jpg", "1.jpg"),
        ("labels.csv", "/home/ann/faces/a/1.jpg", "a/1.jpg", "a/1.jpg"),
    ],
)
def test_common_layouts_resolve(label_files, names, images, expected):
    assert find_images(label_files, names, images) == expected


@pytest.mark.parametrize(
    ("label_files", "names", "images", "expected"),
    [
        ("a/labels.csv", "1.jpg", "b/1.jpg", "-"),
        ("a/labels.csv", "1.jpg", "1.jpg", "-"),
        ("a/labels.csv", "1.jpg 2.jpg", "a/2.jpg b/1.jpg", "- a/2.jpg"),
        ("a/labels.csv", "images/1.jpg", "b/images/1.jpg", "-"),
        ("photos_a/labels.csv", "1.jpg", "photos_b/1.jpg", "-"),
        ("labelled_a/labels.csv", "1.jpg", "labelled_b/1.jpg", "-"),
        ("a/labels/x.csv", "1.jpg", "b/images/1.jpg", "-"),
        ("labels.csv", "1.jpg 2.jpg", "1.jpg b/2.jpg", "1.jpg -"),
        ("labels.csv", "1.jpg 2.jpg", "images/1.jpg backup/2.jpg", "images/1.jpg -"),
        ("labels.csv", "ann/1.jpg ben/1.jpg", "old/ann/1.jpg ben/1.jpg", "- ben/1.jpg"),
        ("labels.csv b/labels.csv", "1.jpg", "b/1.jpg", "-"),
        ("labels/ann.csv labels/ben.csv", "1.jpg", "images/ben/1.jpg", "-"),
        ("labels.csv", "C:/set/a/1.jpg", "b/1.jpg 1.jpg", "-"),
        ("labels.csv", "C:/set/train/ann/1.jpg", "test/ann/1.jpg", "-"),
        ("labels.csv", "C:/set/old/ann/1.jpg C:/set/ann/1.jpg", "ann/1.jpg", "- ann/1.jpg"),
        ("labels.csv", "/home/ann/faces/old/a/1.jpg", "a/1.jpg", "-"),
    ],
)
def test_absent_image_is_not_replaced_by_one_of_another_directory(label_files, names, images, expected):
    assert find_images(label_files, names, images) == expected


def test_ambiguous_name_is_an_error():
    with pytest.raises(PupilmarkError, match=r"1\.jpg could be .*/1\.jpg or .*/1\.jpg"):
        find_images("labels.csv", "1.jpg", "a/1.jpg b/1.jpg")


@pytest.mark.parametrize(
    ("label_file", "name", "image"),
    [
        ("labels.csv", "p{}/1.jpg", "p{}/1.jpg"),
        ("labels.csv", "p{}/left/1.jpg", "raw/p{}/left/1.jpg"),
        ("labels.csv", "C:/set/p{}/1.jpg", "p{}/1.jpg"),
        ("p{}/labels.csv", "1.jpg", "p{}/images/1.jpg"),
        ("labels/p{}.csv", "1.jpg", "images/p{}/1.jpg"),
    ],
)
def test_call_count_is_linear_when_names_repeat(label_file, name, image):
    def count_calls(person_count):
        references = defaultdict(list)
        for person in range(person_count):
            references[ROOT / label_file.format(person)].append(ImageReference(name.format(person)))
        images = [ROOT / image.format(person) for person in range(person_count)]
        with cProfile.Profile() as profile:
            index = ImageIndex(ROOT, images, references)
            assert [image for path in references for image in index.find_images(path, references[path])] == images
        return pstats.Stats(profile).total_calls

    assert count_calls(400) < 5 * count_calls(100)
