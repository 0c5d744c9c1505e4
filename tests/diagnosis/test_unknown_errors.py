import pytest

from fitserve.diagnosis.incidents import diagnose, diagnose_worker
from fitserve.diagnosis.scan import BLOCK
from fitserve.fit.causes import Cause
from tests.diagnosis.failure_logs import ABORT, CACHE, SERVING, START
from tests.diagnosis.server_logs import HEALTHY_LINES, REFUSED, STRAY_ERRORS, TRUNCATED
from tests.diagnosis.wrappings import WRAPPINGS


@pytest.mark.parametrize("line", STRAY_ERRORS)
def test_an_error_that_no_rule_knows_is_unknown_with_its_line(line):
    failure = diagnose([SERVING, line, "\nsrv  update_slots: all slots are idle\n"])
    assert (failure.cause, failure.words) == (Cause.UNKNOWN, " ".join(line.split()))
    for name in ("journal", "colour", "compose"):
        assert diagnose(map(WRAPPINGS[name], (SERVING + line).splitlines())).cause is Cause.UNKNOWN, name


@pytest.mark.parametrize("line", HEALTHY_LINES)
def test_alarming_words_in_a_healthy_log_are_no_failure(line):
    for name, wrap in WRAPPINGS.items():
        assert diagnose(map(wrap, (SERVING + line).splitlines())).words == "", name


@pytest.mark.parametrize("level", ["0.01.000.000 E ", "level=ERROR ", "Error: 500: "])
def test_a_level_that_a_wrapper_puts_on_every_line_says_nothing(level):
    lines = [f"{level}some_fn: {line}\n" for line in SERVING.splitlines()]
    assert diagnose(lines).cause is Cause.NONE
    assert diagnose([*lines, f"{level}some_fn: error: the moon is wrong"]).cause is Cause.UNKNOWN


def test_a_complaint_is_forgotten_if_its_run_gets_further_and_an_error_is_not():
    complaint, error = "load: failed to read the notes\n", "load: error: the notes are torn\n"
    assert diagnose([START, complaint, "constructing llama_context\n"]).cause is Cause.NONE
    assert diagnose([START, complaint, SERVING]).words == complaint.strip()
    assert diagnose([START, error, "constructing llama_context\n"]).words == error.strip()


def test_the_error_before_an_unexplained_crash_is_quoted():
    log = "load: error: the notes are torn\nSegmentation fault"
    assert diagnose([CACHE, log]).words == log


def test_requests_that_failed_earlier_are_not_quoted_for_a_crash():
    refusals = [f"{REFUSED}the moon is in phase {phase}\n" for phase in range(9)]
    assert diagnose([*refusals, ABORT]) == diagnose([ABORT])
    assert diagnose([ABORT, *refusals]) == diagnose([ABORT])


def test_an_error_outweighs_a_prompt_that_was_cut():
    assert diagnose(["error: the notes are torn\n", TRUNCATED]).cause is Cause.UNKNOWN


def test_one_error_is_found_among_many_harmless_ones():
    noise = "".join(f"decode: failed to find a memory slot for batch of size {size}\n" for size in range(9000))
    assert diagnose([noise, "error: the notes are torn\n", noise]).words == "error: the notes are torn"


def test_a_prompt_is_passed_over_however_long_it_is_and_wherever_it_stands():
    prompt = f'msg="chat request" prompt="{"CUDA error: out of memory, " * (BLOCK // 30)}"'
    for lines in (0, BLOCK // 2, BLOCK - 20):
        assert diagnose(["\n" * lines, prompt, "\n"]).cause is Cause.NONE
    assert diagnose([prompt, " fn: CUDA error: out of memory"]).cause is Cause.RUNTIME_OOM


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("state_set_data: error loading state: wrong sequence state magic", Cause.NONE),
        ("x.cpp:8: GGML_ASSERT(n_tokens_all <= cparams.n_batch) failed", Cause.UNKNOWN),
        ("compute pipeline creation failed for matmul\nterminate called after throwing", Cause.UNKNOWN),
    ],
)
def test_our_own_worker_is_not_failed_by_a_stray_error_nor_denied_a_smaller_try(log, cause):
    assert diagnose_worker([log]).cause is cause
    assert diagnose([log]).cause is not cause
