import dataclasses
import operator
from collections import OrderedDict, namedtuple

import pytest

import pullback as pb
from pullback import nn, tree

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


NESTED = {"z": [1, (2, None)], "a": Point(3, Record(4, "text"))}


def test_flatten_and_unflatten_are_inverse():
    leaves, treedef = tree.flatten(NESTED)
    assert leaves == tree.leaves(NESTED) == [3, 4, "text", 1, 2]
    assert treedef.num_leaves == 5
    rebuilt = tree.unflatten(treedef, iter(leaves))
    assert rebuilt == NESTED
    assert list(rebuilt) == ["z", "a"]


def test_structures_ignore_the_insertion_order_of_dicts():
    one, other = [{"a": {"x": 1, "y": 2}, "b": 3}], [{"b": 0, "a": {"y": 0, "x": 0}}]
    assert tree.structure(one) == tree.structure(other)
    assert hash(tree.structure(one)) == hash(tree.structure(other))
    assert tree.unflatten(tree.structure(other), tree.leaves(one)) == one


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1, 2], (1, 2)),
        ([1, None], [1, 2]),
        ({"a": 1}, {"b": 1}),
        (Point(1, 2), (1, 2)),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
    ],
)
def test_different_structures_differ(one, other):
    assert tree.structure(one) != tree.structure(other)


def test_a_structure_is_a_leaf():
    treedef = tree.structure(NESTED)
    assert tree.leaves([treedef]) == [treedef]


def test_map_pairs_by_key_and_takes_deeper_trees():
    assert tree.map(operator.sub, {"a": 5, "b": 7}, {"b": 1, "a": 2}) == {"a": 3, "b": 6}
    assert tree.map(lambda n, row: n * row, [2, None], [[1], None]) == [[1, 1], None]


def test_is_leaf():
    assert tree.map(len, {"a": [1, 2]}, is_leaf=lambda x: isinstance(x, list)) == {"a": 2}
    assert tree.leaves([None, 1], is_leaf=lambda x: x is None) == [None, 1]


def test_reduce_and_all():
    assert tree.reduce(operator.sub, [10, (1, 2)]) == 7
    assert tree.reduce(lambda seen, x: (seen, x), [1], None) == (None, 1)
    assert tree.all([1, {"a": True}, None])
    assert not tree.all([1, {"a": 0}])


def test_paths():
    paths = [("a", 0), ("a", 1, "first"), ("a", 1, "second"), ("z", 0), ("z", 1, 0)]
    assert tree.leaves_with_path(NESTED) == list(zip(paths, tree.leaves(NESTED), strict=True))
    assert tree.leaves_with_path(5) == [((), 5)]
    assert tree.map_with_path(lambda *row: row, {"k": 1}, {"k": 2}) == {"k": (("k",), 1, 2)}


def test_map_over_a_module_keeps_ties_and_settings():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    doubled = tree.map(lambda x: 2 * x, model)
    assert len(tree.leaves(model)) == 3
    assert tree.structure(doubled) == tree.structure(model)
    assert doubled[1].weight is doubled[0].weight
    assert not doubled[0].bias.requires_grad
    assert doubled[0].weight.tolist() == (model[0].weight + model[0].weight).tolist()


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"tree.map: the trees differ at \['a'\]"):
        tree.map(operator.add, {"a": [1, 2]}, {"a": [1]})
    for leaves in ([1], [1, 2, 3]):
        with pytest.raises(ValueError, match=f"has 2 leaves, not {len(leaves)}"):
            tree.unflatten(tree.structure((0, 0)), leaves)
    with pytest.raises(TypeError, match="structure comes first"):
        tree.unflatten([1], tree.structure([0]))
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        pb.tree.leaves(loop)
