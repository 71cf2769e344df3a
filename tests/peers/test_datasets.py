"""Data sets from Hugging Face and PyTorch in a loader, and samplers against PyTorch's."""

import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

import pullback as pb
from pullback import data, nn, optim
from pullback.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 5, 3), np.uint8)
COLUMNS = {
    "text": list("abcdef"),
    "label": list(range(6)),
    "ids": [[n, n + 1] for n in range(6)],
    "matrix": [[[n / 2, 1.0]] * 2 for n in range(6)],
    "ragged": [list(range(n)) for n in range(6)],
    "words": [["w"] * (n + 1) for n in range(6)],
    "maybe": [None, 1, 2, 3, 4, 5],
    "answer": [{"start": n, "text": str(n)} for n in range(6)],
    "image": [Image.fromarray(x) for x in PIXELS],
}


@pytest.fixture(scope="module")
def table():
    return datasets.Dataset.from_dict(COLUMNS)


def rows():
    for n in range(6):
        yield {key: column[n] for key, column in COLUMNS.items()}


def labels(loader):
    return [n for batch in loader for n in batch["label"].tolist()]


KINDS = {
    "table": lambda table: table,
    "subset": lambda table: data.Subset(table, range(6)),
    "joined": lambda table: data.ConcatDataset([table.select([0]), table.select(range(1, 6))]),
    "stream": lambda table: table.to_iterable_dataset(num_shards=3),
    "generator": lambda table: datasets.IterableDataset.from_generator(rows),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_column(table, kind, workers):
    first, second = DataLoader(KINDS[kind](table), 4, num_workers=workers)
    for key in ("label", "ids", "matrix"):
        assert first[key].tolist() + second[key].tolist() == COLUMNS[key]
    for key in ("text", "words", "maybe"):
        assert first[key] == COLUMNS[key][:4]
    assert [x.tolist() for x in first["ragged"]] == COLUMNS["ragged"][:4]
    assert {x.dtype for x in first["ragged"]} == {pb.int64}
    assert (first["ids"].dtype, first["matrix"].dtype) == (pb.int64, pb.float32)
    assert (second["answer"]["start"].tolist(), second["answer"]["text"]) == ([4, 5], ["4", "5"])
    np.testing.assert_allclose(first["image"], np.moveaxis(PIXELS[:4], 3, 1) / 255, atol=1e-6)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_formats(table, kind):
    (batch,) = DataLoader(table.remove_columns("image").with_format(kind), 6)
    assert (batch["ids"].tolist(), type(batch["ids"])) == (COLUMNS["ids"], pb.Tensor)
    assert [x.tolist() for x in batch["ragged"]] == COLUMNS["ragged"]
    assert batch["text"] == COLUMNS["text"]


def test_images_of_several_modes_and_sizes():
    images = [Image.new(mode, (2, 2), "white") for mode in ("L", "RGBA", "1", "RGB")]
    mixed = datasets.Dataset.from_dict({"image": [*images, Image.new("L", (3, 2)), images[0]]})
    same, unequal = DataLoader(mixed, 4)
    assert same["image"].tolist() == np.ones((4, 3, 2, 2)).tolist()
    assert [x.shape for x in unequal["image"]] == [(1, 2, 3), (1, 2, 2)]


def test_a_transform_and_a_collate_fn(table):
    def crop(batch):
        return {"image": [data.random_resized_crop(x, 2) for x in batch["image"]]}

    def run(workers):
        pb.random.seed(0)
        (batch,) = DataLoader(table.with_transform(crop), 6, num_workers=workers)
        return batch["image"].tolist()

    assert np.shape(found := run(0)) == (6, 3, 2, 2) and found == run(2)
    assert next(iter(DataLoader(table, 2, collate_fn=list)))[1]["ragged"] == [0]
    with pytest.raises(TypeError, match=r"one of the splits \['train'\]"):
        DataLoader(datasets.DatasetDict(train=table))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_shuffled_epoch_resumes(table, streamed):
    def make(workers):
        source = table.to_iterable_dataset(3).shuffle(seed=1, buffer_size=4) if streamed else table
        return DataLoader(source, 2, not streamed, num_workers=workers, seed=1)

    expected = labels(make(0))
    assert expected != sorted(expected) == list(range(6))
    next(iter(first := make(2)))
    (second := make(1)).load_state_dict(first.state_dict())
    assert labels(second) == expected[2:]


def test_fit_on_a_table(table):
    def loss(model, batch):
        return nn.mse_loss(model(batch["matrix"][:, 0]), batch["ids"][:, 1:] * 1.0)

    model = nn.Linear(2, 1)
    loader = DataLoader(table.select_columns(["matrix", "ids"]), 3, True)
    history = pb.train.fit(model, optim.SGD(model, 0.1), loss, loader, epochs=40, progress=False)
    assert history[-1]["loss"] < 1e-3


def test_no_library_is_imported():
    code = "import sys, pullback.data; assert not {'datasets', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_pytorch_data_sets_and_samplers():
    class Numbers(torch.utils.data.IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return iter(torch.arange(5))

    loader = DataLoader(Numbers(), 2, num_workers=2)
    assert ([x.tolist() for x in loader], len(loader)) == ([[0, 1], [2, 3], [4]], 3)
    for drop_last in (False, True):
        theirs = torch.utils.data.BatchSampler(range(7), 3, drop_last)
        ours = data.BatchSampler(range(7), 3, drop_last)
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))
        assert [x.tolist() for x in DataLoader(range(7), batch_sampler=theirs)] == list(ours)


def test_workers_take_turns_as_in_pytorch():
    class Divided(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info() or torch.utils.data.get_worker_info()
            return iter(range(100 * info.id, 100 * info.id + [7, 2][info.id]))

    theirs = torch.utils.data.DataLoader(Divided(), 2, num_workers=2)
    assert [x.tolist() for x in DataLoader(Divided(), 2, num_workers=2)] == [
        x.tolist() for x in theirs
    ]
