"""Image folders and augmentations, against Pillow, `colorsys` and NumPy."""

import colorsys
import itertools

import numpy as np
import pytest
from PIL import Image

import pullback as pb
from pullback import data

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
X = np.moveaxis(PIXELS, 2, 0).astype(np.float32) / 255
BATCH = np.stack([X] * 40)
PLACES = np.broadcast_to(np.mgrid[:9, :12], (40, 2, 9, 12))  # each pixel holds its row and column


@pytest.fixture(autouse=True)
def _seed():
    pb.random.seed(0)


def close(got, want, atol=1e-5):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(np.asarray(got), want, rtol=0, atol=atol)


def resized(x, size, kind="bilinear"):
    kind = Image.Resampling[kind.upper()]
    return np.stack([Image.fromarray(plane).resize(size[::-1], kind) for plane in x])


@pytest.mark.filterwarnings("error")
def test_a_folder_of_files_as_they_are_saved(tmp_path):
    for name in ("b/deep", "a", ".ipynb_checkpoints", "a/.thumbnails"):
        (tmp_path / name).mkdir(parents=True)
    image, grey = Image.fromarray(PIXELS), PIXELS[..., 0]
    (exif := Image.Exif())[0x0112] = 6  # to be turned clockwise
    palette, flat = image.quantize(256), Image.new("RGB", (12, 9), (255, 0, 0))
    files = {
        "a/alpha.PNG": (Image.fromarray(np.dstack([PIXELS, grey])), {}, X),
        "a/cmyk.jpg": (flat.convert("CMYK"), {}, np.ones_like(X) * [[[1]], [[0]], [[0]]]),
        "a/grey.png": (Image.fromarray(grey), {}, X[[0, 0, 0]]),
        "a/grey_alpha.png": (Image.fromarray(PIXELS[..., :2]), {}, X[[0, 0, 0]]),
        "a/palette.png": (palette, {"transparency": bytes(range(100))}, X),
        "b/sixteen.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, X[[0, 0, 0]]),
        "b/turned.JPEG": (
            Image.fromarray(grey),
            {"exif": exif, "quality": 100},
            np.rot90(X[[0, 0, 0]], -1, (1, 2)),
        ),
        "b/deep/plain.png": (image, {}, X),
    }
    for name, (saved, options, _) in files.items():
        saved.save(tmp_path / name, **options)
    for name in ("a/._grey.png", "a/.thumbnails/1.png", "a/notes.txt", "labels.csv"):
        (tmp_path / name).write_text("no image")
    folder = data.ImageFolder(tmp_path)
    assert (folder.class_to_idx, folder.targets) == ({"a": 0, "b": 1}, [0] * 5 + [1] * 3)
    for (found, _), (_, _, want) in zip(folder, files.values(), strict=True):
        close(found, want, 0.01)
    small = data.ImageFolder(tmp_path, lambda x: data.resize(x, (4, 4)), lambda n: n + 1)
    ((x, y),) = data.DataLoader(small, 8)
    assert (x.shape, x.dtype, y.tolist()) == ((8, 3, 4, 4), pb.float32, [1] * 5 + [2] * 3)


def test_a_folder_names_what_is_wrong(tmp_path):
    with pytest.raises(FileNotFoundError, match="one for each class"):
        data.ImageFolder(tmp_path)
    (tmp_path / "a").mkdir()
    with pytest.raises(FileNotFoundError, match="a has no valid file"):
        data.ImageFolder(tmp_path)
    assert not len(data.ImageFolder(tmp_path, allow_empty=True))
    Image.fromarray(PIXELS).save(path := tmp_path / "a/cut.png")
    path.write_bytes(path.read_bytes()[:200])
    (tmp_path / "a/empty.jpg").touch()
    Image.fromarray(X[0]).save(tmp_path / "a/floats.tif")
    for at, name in enumerate(["cut.png", "empty.jpg", "floats.tif"]):
        with pytest.raises(OSError, match=f"cannot read .*{name}"):
            data.ImageFolder(tmp_path)[at]


@pytest.mark.parametrize("kind", ["bilinear", "bicubic", "nearest"])
def test_resize(kind):
    close(data.resize(X, (4, 17), kind), resized(X, (4, 17), kind))
    close(data.resize(X[None], 4, kind)[0], resized(X, (4, 5), kind))
    want = np.clip(resized(X, (4, 5), kind), 0, 1)
    close(data.resize(Image.fromarray(PIXELS), 4, kind), want, 0.01)
    whole = data.resize(np.moveaxis(PIXELS, 2, 0), 4, kind)
    assert whole.dtype == pb.uint8
    close(whole, want * 255, 0.501)


def test_center_crop_and_normalize():
    close(data.center_crop(X, (5, 4)), X[:, 2:7, 4:8])
    close(data.center_crop(X, (12, 2)), np.pad(X, [(0, 0), (1, 2), (0, 0)])[..., 5:7])
    mean = np.array([0.1, 0.2, 0.3])
    close(data.normalize(BATCH, mean, 2), (BATCH - mean[:, None, None]) / 2)


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_random_crop_reaches_every_window(mode):
    padded = np.pad(X, [(0, 0), (1, 1), (0, 0)], mode)
    windows = {padded[:, i : i + 9, j : j + 11].tobytes() for i in range(3) for j in range(2)}
    found = data.random_crop(BATCH, (9, 11), (0, 1), padding_mode=mode)
    assert {x.tobytes() for x in np.asarray(found)} == windows
    assert data.random_crop(X, 10, pad_if_needed=True).shape == (3, 10, 10)


def test_random_resized_crop_is_a_crop_and_a_resize():
    places = np.asarray(data.random_resized_crop(PLACES, 24, (0.2, 0.9), interpolation="nearest"))
    boxes = np.concatenate([places[..., 0, 0], places[..., -1, -1] + 1], axis=1)
    pb.random.seed(0)
    found = data.random_resized_crop(BATCH, (3, 14), (0.2, 0.9))
    close(found, [resized(X[:, t:b, i:j], (3, 14)) for t, i, b, j in boxes])
    heights, widths = (boxes[:, 2:] - boxes[:, :2]).T
    assert 0.15 < min(heights * widths / 108) < 0.3 < 0.7 < max(heights * widths / 108) <= 1
    assert 0.6 < min(widths / heights) < 1 < max(widths / heights) < 1.65
    assert len(np.unique(boxes, axis=0)) > 30
    close(data.random_resized_crop(X, 3, (1, 1), (1, 1)), resized(X[..., 1:10], (3, 3)))
    one = data.random_resized_crop(X, 5, rng=pb.random.Generator(1))
    close(
        data.random_resized_crop(Image.fromarray(PIXELS), 5, rng=pb.random.Generator(1)), one, 0.01
    )


def test_flips():
    for flip, axis in ((data.random_horizontal_flip, 2), (data.random_vertical_flip, 1)):
        found = [x.tobytes() for x in np.asarray(flip(BATCH, 0.25))]
        assert 3 < found.count(np.flip(X, axis).tobytes()) == 40 - found.count(X.tobytes()) < 18


def test_random_erasing_fills_one_box():
    found = np.asarray(data.random_erasing(BATCH, 0.75, (0.1, 0.3), (2, 3), [7, 8, 9]))
    masks = found[:, 0] == 7
    close(found, np.where(masks[:, None], np.reshape([7, 8, 9], (3, 1, 1)), BATCH))
    heights, widths = masks.any(2).sum(1), masks.any(1).sum(1)
    assert (masks.sum((1, 2)) == heights * widths).all() and 20 < np.count_nonzero(heights) < 38
    assert (heights >= 1.5 * widths).all() and max(heights * widths) < 0.36 * 108
    noisy = np.asarray(data.random_erasing(np.zeros_like(BATCH), 1, value="random"))
    assert noisy[noisy != 0].std() == pytest.approx(1, abs=0.1)


def test_color_jitter_takes_its_steps_in_any_order():
    def grey(x):
        return np.tensordot([0.299, 0.587, 0.114], x, 1)

    def turn(pixel):
        h, s, v = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((h - 0.2) % 1, s, v)

    steps = (
        lambda x: x * 1.5,
        lambda x: x * 1.25 - grey(x).mean() / 4,
        lambda x: (x + grey(x)) / 2,
        lambda x: np.apply_along_axis(turn, 0, x),
    )
    wanted = []
    for order in itertools.permutations(steps):
        wanted.append(X[:, :2].astype(np.float64))
        for step in order:
            wanted[-1] = np.clip(step(wanted[-1]), 0, 1)
    found = data.color_jitter(BATCH[:, :, :2], (1.5, 1.5), (1.25, 1.25), (0.5, 0.5), (-0.2, -0.2))
    errors = np.abs(np.asarray(found)[:, None] - wanted).max((2, 3, 4))
    assert errors.min(1).max() < 1e-5 and len(set(errors.argmin(1))) > 8
    levels = np.asarray(data.color_jitter(np.full((40, 1, 1, 1), 100, np.uint8), 0.5, hue=0.1))
    assert levels.dtype == np.uint8 and 50 <= levels.min() < 65 < 135 < levels.max() <= 150


def test_jit_draws_what_the_function_draws():
    def augment(x):
        x = data.random_horizontal_flip(data.random_crop(x, 8, 1))
        x = data.color_jitter(data.random_resized_crop(x, 6), 0.4, 0.4)
        return data.random_erasing(data.normalize(x, 0.5, 0.5))

    expected, jitted = [augment(BATCH[:3]) for _ in range(2)], pb.jit(augment)
    pb.random.seed(0)
    close([jitted(BATCH[:3]) for _ in range(2)], np.asarray(expected), 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.resize(X[0], 4), "channels, height, width"),
        (lambda: data.resize(X, 0), "size must be 1 or more"),
        (lambda: data.random_crop(X, 10), "pad_if_needed"),
        (lambda: data.normalize(PIXELS, 0, 1), "to_tensor"),
        (lambda: data.normalize(PIXELS / 255, [0, 0, 0], 1), "have 9 channels"),
        (lambda: data.normalize(X, 0, [1, 0, 1]), "must not be 0"),
        (lambda: data.color_jitter(X * 255, 0.1), "from 0 to 1"),
        (lambda: data.color_jitter(X, hue=0.6), "hue must be"),
        (lambda: data.random_vertical_flip(X, 2), "p must be"),
        (lambda: data.random_resized_crop(X, 4, (1, 0.5)), "scale must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call().tolist()
