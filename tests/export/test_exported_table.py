"""The table of operations through each format: a row agrees with its reference, or is refused."""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from formats import OPTIONS, assert_agree, call, is_refusal, specify
from hosts import export

sys.path.insert(0, str(Path(__file__).parents[1] / "operations"))
from test_table import ROWS, expected, rows, sample, widest, with_specials

PAGE = Path(__file__).parents[2] / "docs/export.md"


def list_cases(row):
    """The widest real and complex types, and one other that differs from row to row."""
    other = row.dtypes[sum(row.name.encode()) % len(row.dtypes)]
    for dtype in dict.fromkeys([*widest(row), other, *(x for x in row.dtypes if x == "float32")]):
        arrays, fixed = sample(row, dtype, 67)
        arrays = with_specials(arrays) if row.special else arrays
        yield [*arrays, *map(np.asarray, fixed)], expected(row, arrays, fixed)


def check(row, suffix):
    """Gives the refusals. All types share one export, unless that is refused."""

    def run_cases(cases):
        groups = [specify(arrays) for arrays, _ in cases]
        with tempfile.TemporaryDirectory() as folder:
            path, f = Path(folder, f"row.{suffix}"), lambda xs: [row.f(*x) for x in xs]
            run = export(path, f, groups, **OPTIONS[suffix])
            got = call(run, [x for arrays, _ in cases for x in arrays])
        assert_agree(got[: len(cases)], [want for _, want in cases], 256, row.name)

    def find_refusals(cases):
        try:
            run_cases(cases)
        except TypeError as error:
            if not is_refusal(error):
                raise
            if len(cases) > 1:
                return {x for case in cases for x in find_refusals([case])}
            return {str(error).partition(" cannot hold ")[2].partition(", at ")[0]}
        return set()

    return find_refusals(list(list_cases(row)))


@pytest.mark.parametrize("suffix", OPTIONS)
@rows(ROWS)
def test_a_row_passes_or_is_refused(row, suffix):
    lacks = re.search(rf"(?m)^\| `\.{suffix}` lacks \|(.*)", PAGE.read_text("utf-8"))[1]
    for refusal in check(row, suffix):
        assert re.search("`.*?`|bits of a float|loop whose carry", refusal)[0] in lacks, (
            "the manual must list it"
        )
