from benchmarks.soak import FAULTS, run_soak


def test_a_short_soak_loses_nothing(tmp_path):
    result = run_soak(tmp_path, seconds=0, least_faults=3, seed=1)
    assert (result.problems, result.leaked_slots) == ([], 0)
    assert result.recoveries.keys() == set(FAULTS)
    assert result.requests["whole"] >= 4 and result.replays >= 3
