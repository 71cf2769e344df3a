import pytest
from programs import check

FOUND_FAULTS = (1261, 1531)  # a split reduction whose second step is itself cut into blocks


@pytest.mark.parametrize("seed", [*range(120), *FOUND_FAULTS])
def test_compiled_program_equals_the_reference(seed):
    check(seed)
