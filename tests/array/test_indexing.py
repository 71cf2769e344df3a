"""Indexing, assignment and `.at[]` against NumPy, on random indices of every kind."""

import warnings

import numpy as np
import pytest

import pullback as pb

COMBINE = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def random_key(rng, shape):
    """Mostly valid indices; NumPy decides which are not."""
    key, axis = [], 0
    while rng.random() < 0.85 and (axis < len(shape) or rng.random() < 0.2):
        size = shape[axis] if axis < len(shape) else 1
        kind = rng.choice(8, p=[0.15, 0.25, 0.25, 0.1, 0.08, 0.07, 0.05, 0.05])
        width = 1
        if kind == 0:
            item = int(rng.integers(-size, size + 1))
        elif kind == 1:
            ends = [None if rng.random() < 0.5 else int(rng.integers(-6, 6)) for _ in range(2)]
            item = slice(*ends, rng.choice([None, 1, 2, -1, -2]))
        elif kind == 2:
            item = rng.integers(
                -size, max(size, 1), [(2,), (3, 1), (1,), (3, 2), (0,)][rng.integers(5)]
            )
        elif kind == 3:
            item = rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.6
            width = np.ndim(item)
        elif kind == 4:
            item, width = None, 0
        elif kind == 5:
            item, width = ..., int(rng.integers(0, 2))
        elif kind == 6:
            item, width = bool(rng.random() < 0.8), 0
        else:
            item = np.array(rng.integers(0, max(size, 1)), np.uint8)
        key.append(item)
        axis += width
    return tuple(key)


def cases(seed, count=150):
    """An array, an index of it, the same index with tensors, and what it selects if it is valid."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape = tuple(rng.choice(5, rng.integers(0, 5), p=[0.04, 0.16, 0.2, 0.3, 0.3]).tolist())
        x, key = rng.standard_normal(shape), random_key(rng, shape)
        ours = tuple(
            pb.asarray(item) if isinstance(item, np.ndarray) and rng.random() < 0.6 else item
            for item in key
        )
        try:
            with warnings.catch_warnings(action="error"):
                selected = x[key]
        except IndexError:
            selected = None
        except DeprecationWarning:  # a bad index that selects nothing
            continue
        yield rng, x, key, ours, selected


def random_values(rng, shape):
    rest = shape[rng.integers(0, len(shape) + 1) :]
    return rng.standard_normal([size if rng.random() < 0.7 else 1 for size in rest])


def same(got, want, key=None):
    np.testing.assert_allclose(np.asarray(got), want, 1e-12, strict=True, err_msg=repr(key))


@pytest.mark.parametrize("seed", range(8))
def test_reading(seed):
    for _, x, key, ours, want in cases(seed):
        if want is not None:
            same(pb.asarray(x)[ours], want, key)
            continue
        try:
            got = np.asarray(pb.asarray(x)[ours])
        except IndexError:
            continue
        assert got.size == 0, key  # an index that is never read need not be checked


@pytest.mark.parametrize("seed", range(8))
def test_writing(seed):
    for rng, x, key, ours, selected in cases(100 + seed):
        if selected is None:
            continue
        values, tensor = random_values(rng, selected.shape), pb.asarray(x)
        # Flat positions, in order, make the last write win and repeats count.
        places = np.arange(x.size).reshape(x.shape)[key].ravel()
        flat = np.broadcast_to(values, selected.shape).ravel()
        name = rng.choice(list(COMBINE))
        combined, assigned = x.flatten(), x.flatten()
        COMBINE[name].at(combined, places, flat)
        assigned[places] = flat
        same(getattr(tensor.at[ours], name)(values), combined.reshape(x.shape), key)
        same(tensor, x)
        tensor[ours] = values
        same(tensor, assigned.reshape(x.shape), key)


@pytest.mark.parametrize("seed", range(2))
def test_gradients_of_reading_and_writing(seed):
    for rng, x, key, ours, selected in cases(200 + seed, 80):
        if selected is None:
            continue
        weights, places = rng.standard_normal(x.shape), np.arange(x.size).reshape(x.shape)[key]

        def loss(x, ours=ours, weights=weights):
            x = x.copy()
            x[ours] = 3 * x[ours]
            return pb.sum(x * weights)

        factors = np.where(np.isin(np.arange(x.size), places), 3, 1).reshape(x.shape)
        same(pb.grad(loss)(pb.asarray(x)), weights * factors, key)


def test_lists_and_integers_of_every_kind():
    x = np.arange(12).reshape(3, 4)
    tensor, one = pb.asarray(x), pb.asarray(1)
    for key in ([], [[0], [-1]], [True, False, True], ([0, 1], (2, 3)), np.int8(-1), range(2)):
        same(tensor[key], x[key], key)
    same(tensor[[one, 2]], x[[1, 2]])
    same(tensor[one:, :: one + 1], x[1:, ::2])
    same(tensor[-(10**30) : 10**30 : 10**30], x[:1])
    assert [row.tolist() for row in tensor] == x.tolist() and 11 in tensor and 12 not in tensor


@pytest.mark.parametrize(
    "key",
    [3, -4, 2**70, [0, 3], np.array([2**64 - 1], "u8"), (0, 0, 0), (..., ...), 1.0, "a", [0.5]],
)
def test_bad_indices_raise_at_once(key):
    x = pb.zeros((3, 4))
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 1


def test_bad_tensor_indices_raise_by_the_read():
    with pytest.raises(IndexError, match=r"test_indexing\.py"):
        pb.zeros(3)[pb.asarray([0, 3])].tolist()
    for key in (pb.ones(2), pb.ones(2, pb.bool)):
        with pytest.raises(IndexError):
            pb.zeros(3)[key]
    with pytest.raises(IndexError):
        pb.zeros(0)[pb.asarray([0])]


def test_masks_that_need_no_count_work_without_values():
    def g(x):
        y = x * 1
        y[y > 4] = -1
        y[1:, y[0] == 1] = 9
        return y, y[np.array([False, True])]

    x = np.arange(12).reshape(2, 2, 3)
    for got, want in zip(pb.vmap(g)(x), zip(*map(g, x), strict=True), strict=True):
        same(got, np.stack(want))


def test_assignment_changes_one_tensor_under_every_name():
    x = pb.arange(4)
    alias, others = x, [x[:], x.reshape(4), +x, pb.array(x), x.astype(x.dtype), x.T, x.copy()]
    x[1:] = x[:-1]
    x[[0, 0]] += 5
    assert alias.tolist() == [5, 0, 1, 2]
    assert all(other.tolist() == [0, 1, 2, 3] for other in others)


def test_assigned_values_take_the_type_of_the_tensor():
    x = pb.zeros(2, pb.int8)
    x[0] = 2.9
    x[1:] = [[-1]]
    assert x.dtype == pb.int8 and x.tolist() == [2, -1]
    assert pb.zeros(1, pb.float64).at[:].set([0.1]).item() == 0.1
    for error, value in ((OverflowError, 300), (TypeError, 1j), (ValueError, [1, 2, 3])):
        with pytest.raises(error):
            x[:] = value
    with pytest.raises(TypeError, match=r"at\.add: cannot put floating values"):
        x.at[0].add(0.5)
    assert x.tolist() == [2, -1]


@pytest.mark.parametrize(
    "statement", ["x[3] = 1", "x[3] += 1", "x[[1, 5], 2:9] = 1", "x = x.at[:, i].add(1)"]
)
def test_updates_reuse_the_memory_of_the_tensor(statement):
    names = {"x": pb.asarray(np.zeros((64, 64))), "i": pb.asarray([2, 7])}
    before = np.asarray(names["x"]).ctypes.data
    exec(statement, names)
    assert np.asarray(names["x"]).ctypes.data == before


def test_a_huge_unsigned_index_does_not_count_from_the_end():
    x, largest = pb.arange(3.0), 2**64 - 1
    huge = pb.asarray(np.uint64(largest))
    assert x.at[huge].get(mode="fill", fill_value=7).item() == 7
    assert x.at[huge].set(7, mode="drop").tolist() == [0, 1, 2]
    assert pb.jit(lambda x, stop: x[:stop].sum())(x, huge).item() == sum([0, 1, 2][:largest])
    assert pb.roll(x, huge).tolist() == np.roll([0, 1, 2], largest % 3).tolist()
    for call in (
        lambda: pb.dynamic_slice(x, [huge], [1]),
        lambda: pb.delete(x, huge),
        lambda: pb.insert(x, huge, 7),
    ):
        with pytest.raises(IndexError):
            call().tolist()


def test_unravel_index_refuses_negative_sizes():
    with pytest.raises(ValueError, match="negative size"):
        pb.unravel_index(5, (-2, -3))
