import programs
import pytest
import sized_programs

# A split reduction whose second step is itself cut into blocks, and a store of single lanes.
FOUND_FAULTS = (1261, 1531, 2669)


@pytest.mark.parametrize("seed", [*range(60), *FOUND_FAULTS])
def test_compiled_program_equals_the_reference(seed):
    programs.check(seed)


@pytest.mark.parametrize("seed", range(40))
def test_one_plan_equals_the_reference_at_every_size(seed):
    sized_programs.check(seed)
