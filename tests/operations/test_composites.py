"""The composite rows, on NumPy. tests/peers compiles them, and checks second derivatives."""

import test_table as table
from table_everyday import COMPOSITES
from table_solvers import SOLVERS

import pullback as pb


@table.rows(COMPOSITES + SOLVERS)
def test_values_derivatives_and_vmap(row):
    with pb.config(compile="never"):
        table.test_values_and_types("never", row)
        table.test_vmap("never", row)
        if table.is_differentiable(row):
            table.test_first_derivatives("never", row)
