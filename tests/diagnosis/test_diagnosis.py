import tracemalloc
from itertools import chain, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fitserve.diagnosis.advice import advice
from fitserve.diagnosis.incidents import diagnose, diagnose_worker
from fitserve.diagnosis.rules import RULES
from fitserve.diagnosis.scan import BLOCK, OVERLAP
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.sizes import MiB
from tests.diagnosis import failure_logs, server_logs
from tests.diagnosis.failure_logs import ABORT, CACHE, CONTEXT, CUDA, NO_CACHE, NO_WORKSPACE, SERVING, SIZE, START
from tests.diagnosis.server_logs import HEALTHY_LINES, STRAY_ERRORS, xid
from tests.diagnosis.wrappings import WRAPPINGS

LOGS = {cause: logs for cause in Cause if (logs := failure_logs.LOGS.get(cause, []) + server_logs.LOGS.get(cause, []))}
CASES = [
    pytest.param(log, (cause, device, size), id=f"{cause}-{number}")
    for cause, logs in LOGS.items()
    for number, (log, device, size) in enumerate(logs)
]


def summary(failure):
    return failure.cause, failure.device, failure.bytes


@pytest.mark.parametrize(("log", "expected"), CASES)
def test_cause_device_and_size_survive_any_wrapping(log, expected):
    for name, wrap in WRAPPINGS.items():
        assert summary(diagnose(map(wrap, log.splitlines()))) == expected, name


def test_a_workers_log_needs_none_of_the_rules_for_servers():
    for cause, logs in failure_logs.LOGS.items():
        assert [summary(diagnose_worker([log])) for log, _, _ in logs] == [(cause, *case[1:]) for case in logs]


def test_every_cause_that_a_log_can_show_is_covered():
    assert set(LOGS) == set(Cause) - {Cause.ESTIMATE, Cause.GUESSES, Cause.HEAD, Cause.DRAFT, Cause.SPILL}


def test_rules_start_with_text_to_search_for():
    assert [rule.pattern for rule in RULES if not all(c.isalpha() or c in " _" for c in rule.pattern[:3])] == []


def test_a_failure_reads_alike_on_either_side_of_a_block_boundary():
    log = CUDA + NO_CACHE
    expected = diagnose([log])
    for shift in range(0, len(log) + 1, 9):
        assert diagnose(["\n" * (BLOCK + OVERLAP - shift), log, "\n" * 2 * OVERLAP]) == expected


def test_chunks_may_be_cut_anywhere():
    log = CACHE + CUDA + NO_WORKSPACE
    assert diagnose(iter(log)) == diagnose([log])


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([CONTEXT + CUDA + NO_CACHE, CACHE + CUDA + NO_WORKSPACE], (Cause.COMPUTE, "CUDA1", SIZE)),
        ([CUDA + NO_WORKSPACE, CUDA.replace("1", "3") + NO_WORKSPACE], (Cause.COMPUTE, "CUDA3", 3630632864)),
        ([CUDA + NO_CACHE, ABORT], (Cause.RUNTIME_OOM, "CUDA2", None)),
        ([ABORT, ABORT.replace("2", "0")], (Cause.RUNTIME_OOM, "CUDA0", None)),
        ([SERVING + ABORT, SERVING * 100], (Cause.RUNTIME_OOM, "CUDA2", None)),
        ([CONTEXT + CUDA + NO_CACHE, START + "Killed\n"], (Cause.OOM_KILLED, "CPU", None)),
        ([CONTEXT + CUDA + NO_CACHE, SERVING + "Segmentation fault\n"], (Cause.UNKNOWN, None, None)),
        ([CONTEXT + CUDA, SERVING], (Cause.KV_CACHE, "CUDA1", SIZE)),
    ],
)
def test_of_several_runs_the_last_failure_counts(runs, expected):
    assert summary(diagnose(runs)) == expected


def test_words_are_the_lines_that_matter():
    failure = diagnose([CACHE, "chatter\n", CUDA.replace("\n", "\x1b[0m\x07\r\n"), "more chatter\n", NO_CACHE])
    assert failure.words == (CUDA + NO_CACHE).strip()


def test_one_endless_line_takes_constant_memory():
    noise = "slot released, kv buffer size = 1.00 MiB; " * 5000
    diagnose([])  # compiles the rules
    tracemalloc.start()
    failure = diagnose(chain(repeat(noise, 30), [(CUDA + NO_WORKSPACE).replace("\n", " ")], repeat(noise, 30)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary(failure) == (Cause.COMPUTE, "CUDA1", SIZE)
    assert peak < 4 * MiB


LINES = sorted({line for logs in LOGS.values() for log, _, _ in logs for line in log.splitlines(keepends=True)})
LINES += [f"{line}\n" for line in STRAY_ERRORS + HEALTHY_LINES]


@settings(deadline=None)
@given(st.lists(st.sampled_from(LINES) | st.text(st.characters()) | st.just("9" * 5000), max_size=40))
def test_any_jumble_gives_short_printable_words(chunks):
    failure = diagnose(chunks)
    assert len(failure.words) < 4000
    assert failure.words.replace("\n", "").isprintable()
    assert bool(failure.words) == (failure.cause is not Cause.NONE)


@pytest.mark.parametrize(
    ("failure", "wanted", "unwanted"),
    [
        (Failure(Cause.COMPUTE), ["--ubatch", "-ub", "num_batch"], "--kv-type"),
        (Failure(Cause.KV_CACHE), ["--context", "num_ctx", "--kv-type"], "--ubatch"),
        (Failure(Cause.GRAPH_SPLIT), ["not a lack of memory", "--gpu-layers"], "--context"),
        (Failure(Cause.WEIGHTS, "CUDA0"), ["Lower --gpu-layers"], "mmap"),
        (Failure(Cause.WEIGHTS, "CPU_REPACK"), ["mmap"], "Lower --gpu-layers"),
        (Failure(Cause.WEIGHTS, words="failed to allocate buffer for MoE cache"), ["--moe-cache"], "--gpu-layers"),
        (Failure(Cause.CONTEXT_EXCEEDED), ["Raise --context", "num_ctx", "lower --parallel"], "--ubatch"),
        (Failure(Cause.BATCH_EXCEEDED), ["Raise --ubatch", "--batch", "num_batch"], "--context"),
        (Failure(Cause.DEVICE_LOST, words=xid(109)), ["--ubatch"], "power"),
        (Failure(Cause.DEVICE_LOST, words=xid(79)), ["power", "--devices"], "--ubatch"),
    ],
)
def test_advice_names_the_setting_that_helps(failure, wanted, unwanted):
    assert all(word in advice(failure) for word in wanted)
    assert unwanted not in advice(failure)


def test_every_cause_has_its_own_advice():
    assert len({advice(Failure(cause)) for cause in Cause}) == len(Cause)
