"""Compiled special functions and their derivatives, against mpmath and SciPy."""

import pytest
from special_cases import CASES, check_edges, check_values, errors, orders_of

import pullback as pb


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    check_values(name, 60, "always")
    with pb.config(compile="always"):
        check_edges(name)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("beta", "gammaincc")])
def test_first_and_second_derivatives(name):
    for orders in (*orders_of(name, 1), *orders_of(name, 2)):
        ((error, point),) = errors(name, 6, orders=orders, tiers=["always"])
        assert error < 1e-10, (orders, point)
