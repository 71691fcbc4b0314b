import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from frostline.data.images import centre_cut
from frostline.data.transforms.darknet import BoxAugmentation, ClassAugmentation
from frostline.sources.darknet.objective import class_targets
from frostline.tasks.classification import rank

NO_BOXES = np.zeros((0, 5), np.float32)


def marked(kind):
    """A grey image with one object, in a colour that tells its class."""
    pixels = np.full((90, 120, 3), 60, np.uint8)
    pixels[25:70, 40:85] = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)][kind]
    return pixels, np.array([[kind, 62.5 / 120, 47.5 / 90, 45 / 120, 45 / 90]], np.float32)


def test_a_plain_mosaic_shows_the_four_corners_that_meet():
    images = np.random.default_rng(0).integers(256, size=(4, 40, 60, 3), dtype=np.uint8)
    points = set()
    for seed in range(12):
        samples = [(image, NO_BOXES) for image in images]
        picture, _ = BoxAugmentation(size=(60, 40)).mosaic(samples, np.random.default_rng(seed))
        got = np.rint(picture * 255)
        y, x = np.argwhere((got == images[3, 0, 0]).all(2))[0]
        top = np.hstack([images[0, -y:, -x:], images[1, -y:, :-x]])
        bottom = np.hstack([images[2, :-y, -x:], images[3, :-y, :-x]])
        assert np.array_equal(got, np.vstack([top, bottom]))
        assert (12 <= x < 48, 8 <= y < 32) == (True, True)
        points.add((x, y))
    assert len(points) > 9


@pytest.mark.parametrize("options", [{}, {"letter_box": True, "resize": 1.5}])
def test_a_bound_mosaics_boxes_are_what_shows_of_their_objects(options):
    augment, checked = (
        BoxAugmentation(size=(96, 64), jitter=0.3, flip=True, mosaic_bound=True, **options),
        0,
    )
    for seed in range(40):
        samples = [marked(kind) for kind in range(4)]
        picture, boxes = augment.mosaic(samples, np.random.default_rng(seed))
        for kind, (pixels, _) in enumerate(samples):
            rows, columns = np.nonzero(np.abs(picture * 255 - pixels[50, 60]).max(2) < 70)
            if own := [box for box in boxes if box[0] == kind and len(rows)]:
                _, x, y, w, h = own[0] * (1, 96, 64, 96, 64)
                seen = columns.min(), columns.max() + 1, rows.min(), rows.max() + 1
                assert seen == pytest.approx((x - w / 2, x + w / 2, y - h / 2, y + h / 2), abs=1.01)
                checked += 1
            else:
                assert min(len(set(rows)), len(set(columns))) <= 1
    assert checked > 80


def test_without_the_bound_boxes_may_pass_their_quadrant_but_not_the_canvas():
    whole = np.array([[0, 0.5, 0.5, 1, 1]], np.float32)
    samples, areas = [(marked(0)[0], whole)] * 4, []
    for bound in (True, False):
        augment = BoxAugmentation(size=(96, 64), jitter=0.3, mosaic_bound=bound)
        made = (augment.mosaic(samples, np.random.default_rng(s)) for s in range(20))
        boxes = np.concatenate([boxes for _, boxes in made])
        assert (np.abs(boxes[:, 1:3] - 0.5) + boxes[:, 3:] / 2).max() < 0.5 + 1e-6
        areas.append(boxes[:, 3:].prod(1).sum() / 20)
    assert areas[0] <= 1 < areas[1]


@pytest.mark.parametrize("flip", [False, True])
def test_a_mosaic_hides_the_fill_where_its_pictures_meet(flip):
    """Half of each image is white and half is black, so that only the fill is grey."""
    pixels = np.zeros((80, 80, 3), np.uint8)
    pixels[:40] = 255
    samples = [(pixels, NO_BOXES)] * 4
    alone = BoxAugmentation(size=(80, 80), jitter=0.15, flip=flip)
    made = [alone.mosaic(samples, np.random.default_rng(s))[0] for s in range(30)]
    single = [alone(samples[0], np.random.default_rng(s))[0] for s in range(30)]
    grey = [np.mean(np.abs(np.array(pictures) - 0.5) < 0.01) for pictures in (made, single)]
    assert grey[0] < grey[1] / 8


def test_mixup_averages_two_pictures_and_joins_their_labels():
    (a, first), (b, second) = samples = marked(0), marked(1)
    picture, boxes = BoxAugmentation(size=(120, 90)).mixup(samples, np.random.default_rng(0))
    np.testing.assert_allclose(picture, (a / 255 + b / 255) / 2, atol=1e-6)
    np.testing.assert_allclose(boxes, np.concatenate([first, second]), atol=1e-6)


def mapping(augment, seed):
    """How the picture's x and y follow from the image's, by ramps in red and green."""
    pixels = np.full((200, 250, 3), 255, np.uint8)
    pixels[..., 0], pixels[..., 1] = np.arange(250), np.arange(200)[:, None]
    picture = augment(pixels, np.random.default_rng(seed)) * 255
    rows, columns = np.nonzero(picture[..., 2] > 254.5)
    places = np.column_stack([columns - 15.5, rows - 15.5, np.ones(len(rows))])
    fit = np.linalg.lstsq(places, picture[rows, columns, :2], rcond=None)[0]
    return fit[:2].T, fit[2], len(rows) / 32**2


def test_a_class_crop_scales_the_shorter_side_and_stays_inside():
    found = [
        mapping(ClassAugmentation(size=(32, 32), min_crop=40, max_crop=50, flip=True), s)
        for s in range(60)
    ]
    assert {round(200 / steps[1, 1]) for steps, _, _ in found} == set(range(40, 51))
    assert all(abs(s[0, 0]) == pytest.approx(s[1, 1], abs=0.02) for s, _, _ in found)
    assert 20 < sum(steps[0, 0] < 0 for steps, _, _ in found) < 40
    assert min(inside for _, _, inside in found) == 1
    assert np.ptp([centre[0] for _, centre, _ in found]) > 70


def test_a_class_crop_turns_stretches_and_centres_what_is_too_small():
    augment = ClassAugmentation(size=(32, 32), min_crop=16, max_crop=16, angle=20, aspect=1.25)
    found = [mapping(augment, seed) for seed in range(60)]
    angles = [np.degrees(np.arctan2(steps[1, 0], steps[0, 0])) for steps, _, _ in found]
    aspects = [np.divide(*np.linalg.norm(steps, axis=0)) for steps, _, _ in found]
    assert (min(angles), max(angles)) == pytest.approx((-20, 20), abs=2)
    assert (min(aspects), max(aspects)) == pytest.approx((0.8, 1.25), abs=0.03)
    assert all(centre == pytest.approx((124.5, 99.5), abs=0.6) for _, centre, _ in found)
    assert max(inside for _, _, inside in found) < 0.5


@pytest.mark.parametrize(
    ("image", "size", "scaled"),
    [((50, 31), (16, 16), (25, 16)), ((9, 20), (16, 12), (16, 35)), ((30, 30), (8, 13), (8, 8))],
)
def test_a_classifier_sees_the_centre_of_the_resized_image(image, size, scaled):
    pixels = np.random.default_rng(0).integers(256, size=(*image[::-1], 3), dtype=np.uint8)
    whole = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    whole = F.interpolate(whole, scaled[::-1], mode="bilinear", align_corners=True)
    padded = cv2.copyMakeBorder(whole[0].permute(1, 2, 0).numpy(), *[9] * 4, cv2.BORDER_REPLICATE)
    left, top = (9 + int((a - b) / 2) for a, b in zip(scaled, size, strict=True))
    want = padded[top : top + size[1], left : left + size[0]]
    np.testing.assert_allclose(centre_cut(pixels, *size).permute(1, 2, 0), want, atol=1e-5)


def test_targets_and_ranks():
    want = [[0.8, 0.1, 0.1], [0.1, 0.8, 0.8], [0.1, 0.1, 0.1]]
    np.testing.assert_allclose(class_targets([(0,), (1, 2), ()], 3, 0.2), want)
    assert [rank(torch.tensor([0.3, 0.4, 0.3]), kind) for kind in range(3)] == [1, 0, 2]
    assert rank(torch.full((3,), torch.nan), 0) == 2
