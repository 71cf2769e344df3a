import programs
import pytest
import sized_programs

FOUND_FAULTS = (1261, 1531)  # a split reduction whose second step is itself cut into blocks


@pytest.mark.parametrize("seed", [*range(60), *FOUND_FAULTS])
def test_compiled_program_equals_the_reference(seed):
    programs.check(seed)


@pytest.mark.parametrize("seed", range(40))
def test_one_plan_equals_the_reference_at_every_size(seed):
    sized_programs.check(seed)
