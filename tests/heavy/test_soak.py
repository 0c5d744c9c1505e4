import pytest

from benchmarks.soak import run_soak
from benchmarks.soak_faults import FAULTS


@pytest.mark.timeout(900)
def test_one_fault_of_each_kind_loses_nothing(tmp_path):
    result = run_soak(tmp_path, faults=len(FAULTS), seed=1)
    assert (result.problems, result.leaked_slots) == ([], 0)
    assert result.recoveries.keys() == set(FAULTS)
    assert result.requests["whole"] >= len(FAULTS) and result.replays >= 3
    assert all(first == last for first, last in result.settings)
