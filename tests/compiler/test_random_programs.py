import pytest
from programs import check


@pytest.mark.parametrize("seed", range(120))
def test_compiled_program_equals_the_reference(seed):
    check(seed)
