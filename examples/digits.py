"""Make a web page that classifies a drawn digit, and learns from corrections in the browser.

It trains on the 8x8 handwritten digits that come with scikit-learn (by E. Alpaydin and C. Kaynak),
and exports one function, with its optimiser and random state, as WebAssembly.
"""

import argparse
import functools
import http.server
import shutil
from pathlib import Path

from sklearn.datasets import load_digits

import pullback as pb
from pullback import nn, optim

BATCH, STEPS, LESSON = 64, 3000, 12  # a correction takes a lesson of so many steps


def make_classifier():
    digits = load_digits()
    images, labels = pb.asarray(digits.images, pb.uint8), pb.asarray(digits.target)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
    optimizer = optim.AdamW(model, lr=2e-3)

    def draw_batch():
        """Shifted, thickened and noisy, since a mouse is not a pen."""
        rows = pb.random.integers(BATCH, high=len(labels))
        x = pb.vmap(lambda x: pb.roll(x, pb.random.integers((), low=-1, high=2), 1))(images[rows])
        x = x / 16 * pb.random.uniform((BATCH, 1, 1), low=0.7, high=1.6)
        return pb.clip(x + 0.1 * pb.random.normal(x.shape), 0, 1), labels[rows]

    def learn(x, y):
        optimizer.step(pb.grad(lambda model: nn.cross_entropy(model(x), y))(model))

    def classify(image, label):
        """The chance of each digit, after a lesson if the label is not negative."""

        def rehearse(_, nothing):  # old examples beside the new one, so that they are not forgotten
            (x, y), is_new = draw_batch(), pb.arange(BATCH) < BATCH // 8
            learn(pb.where(is_new[:, None, None], image, x), pb.where(is_new, label, y))

        pb.fori_loop(0, pb.where(label < 0, 0, LESSON), rehearse, None)
        return nn.softmax(model(image[None]), axis=1)[0]

    step = pb.jit(lambda: learn(*draw_batch()))
    for _ in range(STEPS):
        step()
    return classify


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the page")
    parser.add_argument("--serve", type=int, metavar="PORT", help="then serve it on this computer")
    options = parser.parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    pb.random.seed(0)
    specs = pb.Spec((8, 8)), pb.Spec((), pb.int32)
    pb.export(options.folder / "digits.wasm", make_classifier(), *specs)
    shutil.copyfile(Path(__file__).with_suffix(".html"), options.folder / "index.html")
    print(f"wrote the page to {options.folder}")
    if options.serve is not None:
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=options.folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", options.serve), handler) as server:
            print(f"open http://127.0.0.1:{server.server_port}", flush=True)
            server.serve_forever()


if __name__ == "__main__":
    main()
