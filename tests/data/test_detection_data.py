import cv2
import numpy as np
import pytest

import frostline as fl
from frostline.codecs.labels import read_boxes, read_names
from frostline.data.datasets.detection import DetectionSet
from frostline.data.images import read_image
from frostline.data.prefetch import prefetched
from frostline.data.transforms.darknet import BoxAugmentation


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def picture(path, value=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(".png", np.full((4, 4, 3), value, np.uint8))[1].tobytes())


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.25 0.5 0.125",
        "\ufeff1.0\t.5  2.5e-1 0.5 0.125 # cell\r\n\r\n",
        "1,0.5,0.25,0.5,0.125\n",
        "1, 0.5, 0.25, 0.5, 0.125\n",
    ],
)
def test_labels_as_people_write_them(tmp_path, text):
    assert read_boxes(write(tmp_path / "a.txt", text), 2).tolist() == [[1, 0.5, 0.25, 0.5, 0.125]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 .5 .5 .1 .1", "class 2 is out of range"),
        ("0.5 .5 .5 .1 .1", "class 0.5 is out of range"),
        ("0 320 240 50 50", "in pixels"),
        ("0 0,5 0,5 0,1 0,1", "decimal commas"),
        ("0 .5 .5 -.1 .1", "negative size"),
        ("0 .5 .5 .1", "five numbers"),
        ("cat .5 .5 .1 .1", "five numbers"),
        ("0 nan .5 .1 .1", "five numbers"),
    ],
)
def test_bad_labels_name_their_line(tmp_path, line, message):
    with pytest.raises(fl.FrostlineError, match=f"a.txt:2: .*{message}"):
        read_boxes(write(tmp_path / "a.txt", f"0 .5 .5 .1 .1\n{line}\n"), 2)


def test_boxes_of_zero_size_are_skipped_with_one_warning(tmp_path):
    path = write(tmp_path / "a.txt", "0 .5 .5 0 0\n1 .5 .5 .1 .1\n0 .5 .5 .1 0\n")
    with pytest.warns(fl.FrostlineWarning, match=r"a\.txt:1: a box of zero size") as caught:
        assert read_boxes(path, 2)[:, 0].tolist() == [1]
    assert len(caught) == 1


def test_names(tmp_path):
    assert read_names(write(tmp_path / "n", "red cell\r\nné\n\n"), 2) == ["red cell", "né"]
    for text, message in (("a\n\nb\n", "n:2: a blank line"), ("a\n", "1 names")):
        with pytest.raises(fl.FrostlineError, match=message):
            read_names(write(tmp_path / "n", text), 2)


def test_paths_are_tried_from_the_working_directory_first(tmp_path, monkeypatch):
    for folder, name, value in (("work", "a", 1), ("set", "a", 2), ("set", "é b", 3)):
        picture(tmp_path / folder / "images" / f"{name}.PNG", value)
        write(tmp_path / folder / "labels" / f"{name}.txt", f"{value} .5 .5 .1 .1")
    monkeypatch.chdir(tmp_path / "work")
    data = DetectionSet(write(tmp_path / "set" / "list", "images/a.PNG\n\nimages\\é b.PNG"), 4, 3)
    assert [int(data.pixels(index).max()) for index in (0, 1)] == [1, 3]
    assert [boxes[0, 0] for boxes in data.boxes] == [1, 3]


def test_all_problems_are_reported_at_once(tmp_path):
    picture(tmp_path / "a.png")
    write(tmp_path / "a.txt", "9 .5 .5 .1 .1")
    write(tmp_path / "b.png", "")
    write(tmp_path / "b.txt", "")
    with pytest.raises(
        fl.FrostlineError, match=r"(?s)3 problems.*list:3.*b\.png: cannot.*a\.txt:1"
    ):
        DetectionSet(write(tmp_path / "list", "a.png\nb.png\nc.png\n"), 2, 3)


def test_a_missing_label_file_means_no_objects_unless_all_are_missing(tmp_path):
    picture(tmp_path / "a.png")
    picture(tmp_path / "b.png")
    listing = write(tmp_path / "list", "a.png\nb.png\n")
    with pytest.raises(fl.FrostlineError, match="no image has a label file"):
        DetectionSet(listing, 2, 3)
    write(tmp_path / "a.txt", "")
    with pytest.warns(fl.FrostlineWarning, match=r"b\.png"):
        assert len(DetectionSet(listing, 2, 3)) == 2


def test_images_become_8_bit_rgb(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((2, 2, 4), (0, 0, 65535, 65535), np.uint16))
    assert read_image(tmp_path / "a.png")[0, 0].tolist() == [255, 0, 0]
    assert read_image(tmp_path / "a.png", channels=1).shape == (2, 2, 1)


@pytest.mark.parametrize("options", [{}, {"resize": 1.5}, {"resize": 0.7}, {"letter_box": True}])
def test_boxes_stay_on_their_objects(options):
    pixels = np.zeros((120, 200, 3), np.uint8)
    pixels[20:60, 30:80] = 255
    boxes = np.array([[1, 55 / 200, 40 / 120, 50 / 200, 40 / 120]], np.float32)
    augment, centres = (
        BoxAugmentation(size=(96, 64), jitter=0.3, flip=True, hue=0.1, exposure=1.2, **options),
        [],
    )
    for seed in range(60):
        image, moved = augment((pixels, boxes), np.random.default_rng(seed))
        assert (image.shape, image.min() >= 0, image.max() <= 1) == ((64, 96, 3), True, True)
        rows, columns = np.nonzero(image.mean(2) > 0.5)
        if not len(moved):
            assert min(len(set(rows)), len(set(columns))) <= 1
        elif len(rows):
            _, x, y, w, h = moved[0] * (1, 96, 64, 96, 64)
            seen = columns.min(), columns.max() + 1, rows.min(), rows.max() + 1
            assert seen == pytest.approx((x - w / 2, x + w / 2, y - h / 2, y + h / 2), abs=1)
            centres.append(x)
    assert 15 < sum(x > 48 for x in centres) < 45


def test_without_augmentation_the_picture_is_unchanged():
    pixels = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    image, _ = BoxAugmentation(size=(12, 8))(
        (pixels, np.zeros((0, 5), np.float32)), np.random.default_rng(0)
    )
    np.testing.assert_allclose(image, pixels / 255, atol=1e-6)


@pytest.mark.parametrize("workers", [0, 3])
def test_prefetching_keeps_the_order_and_passes_errors_on(workers):
    results = prefetched(lambda n: 1 / (20 - n), range(30), workers)
    assert [next(results) for _ in range(20)] == [1 / (20 - n) for n in range(20)]
    with pytest.raises(ZeroDivisionError):
        next(results)
