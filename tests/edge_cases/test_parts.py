"""A write to a part of a tensor lands in the whole, or raises, or was meant for the part."""

import copy
import pickle

import numpy as np
import pytest
from numerics import line_of

import pullback as pb
from pullback import nn

both_ways = pytest.mark.parametrize("run", [lambda f: f, pb.jit], ids=["plain", "jit"])

UNNAMED = [  # NumPy's views do the same
    "x[0][1] = 1",
    "x[0][1] += 1",
    "x[1][::2][0][None][0, 1] = 7",
    "x[:, 1:][..., 0] *= 2",
    "x.T[0] = 1",
    "x.T[1][2] -= 5",
    "x.mT[1, 0] = 1",
    "x.reshape(-1)[\n5] = 1",
    "x.ravel()[::5] = 0",
    "x.transpose(1, 2, 0)[0] = 1",
    "x.swapaxes(0, 1)[2] = 1",
    "x[:1].squeeze(0)[1] = 1",
    "x.real[0] = 1",
    "x.real += 1",
    "x.reshape(4, 6)[x.reshape(4, 6) > 20] = 0",
    "xp.moveaxis(x, 0, -1)[1] = 1",
    "xp.expand_dims(x, 0)[0, 1] = 1",
    "xp.flip(x, 1)[:, 0] = 1",
    "xp.atleast_2d(x)[0] = 1",
    "xp.split(x, 2, axis=2)[1][0] = 1",
    "xp.unstack(x, axis=1)[2][...] = 1",
]


@both_ways
@pytest.mark.parametrize("statement", UNNAMED)
def test_a_write_to_an_unnamed_part_lands(statement, run):
    want = np.arange(24.0).reshape(2, 3, 4)
    x, code = pb.asarray(want), compile(statement, "<test>", "exec")
    exec(code, {"x": want, "xp": np})
    run(lambda x: exec(code, {"x": x, "xp": pb}))(x)
    assert x.tolist() == want.tolist()


def test_it_also_lands_where_numpy_would_write_to_a_copy():
    x = pb.zeros((3, 2))
    x[[0, 2]][1] = 1
    x[x > 0][0] = 2
    x.flatten()[0] = 3
    x.diagonal()[1] = 4
    x[pb.asarray(1)][0] = 0
    pb.stop_gradient(x)[1, 0] += 4
    pb.linalg.diagonal(x[1:])[0] += 1
    assert x.tolist() == [[3, 0], [5, 4], [2, 1]]
    with pytest.raises(TypeError, match=r"x\[index\] = values"):
        nn.init.zeros_(x[[0, 1]])


def test_the_parts_of_a_complex_number_can_be_written():
    z = pb.zeros(2, dtype=pb.complex64)
    z.real[0], z.imag[1] = 1, 2
    z.imag += 1
    assert z.tolist() == [1 + 1j, 3j]


def test_functions_that_write_to_their_argument_reach_the_whole():
    x = -pb.ones((2, 2))
    nn.relu(x[0], inplace=True)
    nn.init.constant_(x.T[1], 3)
    assert x.tolist() == [[0, 3], [-1, 3]]


def test_a_write_through_detach_keeps_the_other_derivatives():
    def f(x):
        y = x * x
        y.detach()[0] = x[1]
        return y.sum()

    assert [t.tolist() for t in pb.value_and_grad(f)(pb.asarray([1.0, 2.0]))] == [6, [0, 4]]
    weight = nn.Parameter(pb.ones(2)).requires_grad_()
    weight.detach()[...] = 3
    (weight * weight).sum().backward()
    assert weight.grad.tolist() == [6, 6]


NAMED = {
    "slice": lambda x: x[:1],
    "row": lambda x: next(iter(x)),
    "element in a loop": lambda x: next(iter(x[0])),
    "piece": lambda x: pb.split(x, 2)[0],
    "reshape": lambda x: x.reshape(-1),
    "part of a part": lambda x: x.T[0][:1],
    "detached": lambda x: x.detach(),
    "tensor index": lambda x: x[pb.asarray(0)],
}


@both_ways
@pytest.mark.parametrize("name", NAMED)
def test_reading_the_whole_after_an_unread_write_raises_once(name, run):
    def f(x):
        part = NAMED[name](x)
        part += 1  # stray
        return x * 2

    x = pb.zeros((2, 2))
    with pytest.raises(RuntimeError, match=line_of("stray")):
        run(f)(x)
    assert not x.any()


def bump(part):
    part[...] = 1


@pytest.mark.parametrize("write", [bump, pb.jit(bump)], ids=["plain", "jit"])
@pytest.mark.parametrize("read", [pb.sum, pb.jit(pb.sum), lambda x: x[0, 1], np.asarray])
def test_every_kind_of_read_notices(write, read):
    x = pb.realize(pb.zeros((2, 2)))
    read(x)
    write(x[0])
    with pytest.raises(RuntimeError, match="a part of this tensor was written"):
        read(x)


def test_a_stray_write_inside_jit_cannot_hide_there():
    with pytest.raises(RuntimeError, match="a part of this tensor was written"):
        pb.jit(lambda x: bump(x[0]))(pb.zeros((2, 2)))


def test_a_scan_cannot_write_to_its_rows_in_vain():
    with pytest.raises(TypeError, match="writes to its slice of xs"):
        pb.scan(lambda c, row: (c, bump(row)), 0, pb.zeros((2, 2)))
    assert pb.scan(lambda c, row: (c, row.__iadd__(1)), 0, pb.zeros(2))[1].tolist() == [1, 1]


def test_an_optimizer_of_a_slice_does_not_train_in_vain():
    x = pb.ones(4)
    pb.optim.SGD([x[:2]], lr=1.0).step([pb.ones(2)])
    with pytest.raises(RuntimeError, match="a part of this tensor was written"):
        x.tolist()


def test_a_moving_average_through_a_state_dict_raises_at_the_next_call():
    model, x = nn.Linear(2, 2), pb.ones(2)
    forward = pb.jit(lambda x: model(x))
    before = forward(x).tolist()
    for value in model.state_dict().values():
        value *= 0.5
    with pytest.raises(RuntimeError, match="state_dict"):
        forward(x)
    assert forward(x).tolist() == before
    state = model.state_dict()
    for value in state.values():
        value *= 0
    model.load_state_dict(state)
    model.state_dict()["bias"][0] = 1
    assert forward(x).tolist() == [1, 0]


@both_ways
def test_a_part_that_is_read_is_a_snapshot(run):
    def f(x):
        total, first, chosen, other = x[0], x[0, 0], x[pb.asarray([0, 1])], x * 1
        for i in (1, 2):
            total += x[i]
        rows = []
        for row in other:
            row += 1
            rows.append(row)
        first += 1  # NumPy copies these two as well
        chosen += 1
        return total + pb.stack(rows).sum(0) + x.sum(0) + first + chosen[0]

    x = pb.arange(6.0).reshape(3, 2)
    assert run(f)(x).tolist() == [23, 33] and x.sum().item() == 15


def test_a_jitted_function_may_use_a_slice_as_scratch():
    def centred(batch):
        batch -= batch.mean()
        return batch * 2

    data = pb.arange(4.0)
    assert pb.jit(centred)(data[:2]).tolist() == [-1, 1] and data.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("x", [pb.ones(2), nn.Parameter(pb.ones(2)), pb.structured([1], (0, 0))])
def test_an_unknown_attribute_cannot_be_assigned(x):
    for twin in (x, copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        with pytest.raises(AttributeError, match="gradient"):
            twin.gradient = x


def test_an_old_pickle_keeps_the_attributes_that_it_was_given(request):
    request.addfinalizer(lambda: delattr(pb.Tensor, "no_decay"))  # other tests list its members
    build, arguments, state = nn.Parameter(pb.ones(2)).__reduce__()
    (old := build(*arguments)).__setstate__(state | {"no_decay": True})
    assert pickle.loads(pickle.dumps(old)).no_decay and not hasattr(pb.ones(2), "no_decay")


@pytest.mark.parametrize("share", [pb.from_dlpack, lambda a: pb.asarray(a, copy=False)])
def test_what_is_computed_from_shared_memory_does_not_follow_it(share):
    source, held = np.ones(3), pb.zeros(3, dtype=pb.float64)
    x = share(source)
    held[...] = x
    results = [x * 1, x[:], x.copy(), x.reshape(3), pb.grad(lambda w: w @ x)(np.ones(3)), held]
    source += 1
    assert x.tolist() == [2] * 3 and [y.tolist() for y in results] == [[1] * 3] * len(results)
