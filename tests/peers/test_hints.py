"""The advice of each hint gives what its example gives in PyTorch, JAX or NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hint_cases import ADVISED, SETTINGS, make_ours, make_variables, run, run_advice

import pullback as pb

# They need a GPU, a file or optax, change settings, or are ported or obsolete spellings.
NOT_RUN = re.compile(
    r"cuda|pin_memory\(|path|optax|set_|torch\.(compile|pad|seed|reshape|profiler)|assert_allclose"
    r"|jax\.(scan|tree_map|tree_leaves|checkpoint\(f, use)|learning_rate|model\.compile"
    r"|get_device|rng_state|norm\(v, p=|generator=|prevent_cse|nn\.Dense|^rng\."
)
IS_RANDOM = re.compile(r"random|\.init\.|empty|rng")


def run_example(hint):
    if re.search(r"\b(jax|jnp)\.|devices|block_until", hint.example):
        theirs = make_variables(hint.example, jnp.asarray) | {"jax": jax, "jnp": jnp}
        return run(hint.example, theirs | {"key": jax.random.key(0)})
    theirs = make_variables(hint.example, torch.from_numpy, torch) | {
        "torch": torch,
        "optim": torch.optim,
    }
    return run(hint.example, theirs | {"nn": torch.nn, "F": torch.nn.functional})


def list_arrays(result):
    """The numbers in a result, or None if it is something else, such as a type or a module."""
    if isinstance(result, tuple | list):
        parts = list(map(list_arrays, result))
        return None if None in parts else [array for part in parts for array in part]
    if isinstance(result, torch.Tensor):
        result = result.detach().resolve_conj()
        return [(result.float() if result.dtype is torch.bfloat16 else result).numpy()]
    if isinstance(result, pb.Tensor):
        return [np.asarray(result, "f" if result.dtype == pb.bfloat16 else None)]
    is_array = isinstance(result, jax.Array | np.ndarray | int | float)
    return [np.asarray(result)] if is_array else None


CASES = [
    hint
    for hint in ADVISED
    if not (NOT_RUN.search(hint.example) or hint.advice.startswith(SETTINGS))
    and "Generator" not in hint.advice
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hint", CASES, ids=lambda hint: hint.example)
def test_advice_gives_the_same_result(hint):
    expected, actual = list_arrays(run_example(hint)), list_arrays(run_advice(hint))
    if expected is None:
        pytest.skip("both run, but give no numbers")
    assert [x.shape for x in actual] == [x.shape for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype.kind == theirs.dtype.kind
        if not IS_RANDOM.search(hint.advice) and "svd(" not in hint.advice:
            np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)


METHODS = [x for x in CASES if x.example.startswith("x.") and not IS_RANDOM.search(x.advice)]


@pytest.mark.filterwarnings("ignore")
def test_advice_keeps_the_gradient():
    compared = 0
    for hint in METHODS:
        theirs = make_variables(hint.example, torch.from_numpy, torch) | {"torch": torch}
        ours = make_ours(hint.advice)
        inputs = [side["x"].requires_grad_() for side in (theirs, ours)]
        theirs["x"], ours["x"] = (x * 1 for x in inputs)  # a leaf cannot be changed in place
        try:
            expected = run(hint.example, theirs)
            (expected * expected).sum().backward()
        except (AttributeError, RuntimeError, TypeError):  # PyTorch has no gradient here
            continue
        actual = run(hint.advice, ours)
        if actual.requires_grad:  # `x[...] = 0` leaves nothing of `x`
            (actual * actual).sum().backward()
        gradient = 0 if inputs[1].grad is None else inputs[1].grad
        wanted = inputs[0].grad.numpy(force=True)
        np.testing.assert_allclose(gradient, wanted, 2e-3, 1e-4, err_msg=hint.advice)
        compared += 1
    assert compared > 100
