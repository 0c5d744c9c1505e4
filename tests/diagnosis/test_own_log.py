"""fitserve's own log, as the code that writes it words it."""

import ast
import logging
import tracemalloc
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

import fitserve
from fitserve.api.errors import as_api_error
from fitserve.api.http.request import FinishedRequest
from fitserve.api.metrics import RequestMetrics
from fitserve.cli.logs import JsonFormatter, TextFormatter
from fitserve.diagnosis.advice import WORKER_TROUBLES
from fitserve.diagnosis.explanation import explain
from fitserve.fit.attempt import Attempt, Change
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.planner.reasons import in_words
from fitserve.fit.recovery.fallbacks import caused_by
from fitserve.fit.recovery.retry import MOST_ATTEMPTS, Setback, keeps_crashing, out_of_attempts, why_hopeless
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import MiB
from fitserve.models.errors import ModelError
from fitserve.models.gguf import read_header
from fitserve.supervisor.record.log import ModelLog
from fitserve.worker.process import BUILT_ELSEWHERE
from tests.diagnosis.failure_logs import ABORT, CUDA
from tests.diagnosis.wrappings import KEEPERS, WRAPPINGS

SIZE = 11616 * MiB
BEFORE = Settings(context=92928)
AFTER = replace(BEFORE, context=60416)
METER = SimpleNamespace(cost_between=lambda *_: "still 94 tokens a second", cost_of=lambda *_: "")
MODEL = ModelLog("org/my model:Q4_K_M")
OTHER = ModelLog("other")
HUNG = Failure(Cause.UNKNOWN, words="the worker hung")
NO_CACHE = Failure(Cause.KV_CACHE, "CUDA1", SIZE)

FAILURES = [
    *(Failure(cause, "CUDA1", SIZE) for cause in Cause if cause.row.buffer),
    Failure(Cause.WEIGHTS, "10.0.0.2:50052/0", SIZE),
    Failure(Cause.COMPUTE),
    Failure(Cause.RUNTIME_OOM, "CUDA1"),
    Failure(Cause.GUESSES, "CUDA1"),
    Failure(Cause.SPILL, "CUDA1", words="CUDA1 is over its size, and its driver is using slow system memory instead"),
    Failure(Cause.OOM_KILLED, "CPU", words="the worker was killed for memory"),
    Failure(Cause.GRAPH_SPLIT, words="/src/ggml-backend.cpp:9: GGML_ASSERT(i_split < GGML_SCHED_MAX_SPLITS) failed"),
    Failure(
        Cause.GRAPH_REALLOC, "CUDA1", SIZE, f"failed to allocate CUDA1 buffer of size {SIZE}\nfailed to allocate graph"
    ),
    Failure(Cause.DEVICE_LOST, "CUDA1", words="CUDA error: unspecified launch failure\n current device: 1, in f"),
    Failure(Cause.RPC, words="a node is gone"),
    Failure(Cause.NOT_MEMORY, words="CUDA error: an illegal memory access was encountered"),
    Failure(Cause.UNKNOWN, words="the worker was killed, with no sign of memory pressure"),
    Failure(Cause.UNKNOWN, words="the worker exited with signal SIGSEGV."),
    Failure(Cause.BAD_OUTPUT, words="the model's output is not finite (NaN or infinity)"),
    HUNG,
]


def summary(failure):
    return failure.cause, failure.device, failure.bytes


def fall_back(failure, log=MODEL):
    log.fell_back(failure, BEFORE, AFTER, caused_by(failure.cause, BEFORE, AFTER, 0), METER)


def load(log=MODEL):
    log.loaded(Attempt(started=0, outcome="loaded", settings=AFTER, predicted=()))


def request(status, error=None):
    finished = FinishedRequest(request_id="ab12", route="/v1/completions", model="m", status=status, error=error)
    finished.record(SimpleNamespace(count_request=lambda *_: None))


def refuse(status, code, reason):
    refused = FinishedRequest(
        request_id="ab12", route="/v1/completions", model="m", status=status, error=code, reason=reason
    )
    refused.record(RequestMetrics(CollectorRegistry()))


def say(level, message, **fields):
    logging.getLogger("fitserve").log(level, "%s", message, extra={"fields": fields})


@pytest.fixture
def read(caplog):
    """Explains what has been logged, which must read alike in each format and under each wrapping."""
    caplog.set_level(logging.DEBUG, "fitserve")

    def read(then="", *, needs_lines=False):
        wrappings = WRAPPINGS | KEEPERS
        if then or needs_lines:
            del wrappings["joined"], wrappings["json"]
        found = {}
        for formatter in (TextFormatter(), JsonFormatter()):
            lines = "".join([*(f"{formatter.format(record)}\n" for record in caplog.records), then]).splitlines()
            for name, wrap in wrappings.items():
                failure, advice = explain(map(wrap, lines))
                found[type(formatter).__name__, name] = *summary(failure), advice
        first = next(iter(found.values()))
        assert found == dict.fromkeys(found, first)
        assert "llama.cpp" not in first[-1]
        return first[:-1], first[-1]

    return read


def test_every_cause_of_a_workers_failure_is_tried():
    only_in_other_tests = {Cause.ESTIMATE, Cause.CONTEXT_EXCEEDED, Cause.BATCH_EXCEEDED, Cause.NONE}
    only_in_other_tests |= {Cause.HEAD, Cause.DRAFT}
    assert {failure.cause for failure in FAILURES} == set(Cause) - only_in_other_tests


@pytest.mark.parametrize("failure", FAILURES, ids=lambda failure: failure.cause)
def test_a_failure_is_read_from_each_line_that_can_tell_of_it(failure, read, caplog):
    crash = Setback(failure, outside=True)
    too_many_loads = out_of_attempts([crash] * MOST_ATTEMPTS)
    too_many_crashes = keeps_crashing(failure)
    for write, outcome in (
        (lambda: fall_back(failure), "was trying again"),
        (
            lambda: (fall_back(failure), load()),
            "recovered by itself: org/my model:Q4_K_M loaded with context 92,928 ->",
        ),
        (lambda: (MODEL.restart(failure), load()), "recovered by itself"),
        (lambda: (MODEL.went_back(failure), load()), "recovered by itself"),
        (lambda: OTHER.failed(too_many_loads), "gave up on other"),
        (lambda: OTHER.failed(too_many_crashes), "gave up on other"),
    ):
        caplog.clear()
        write()
        found, advice = read()
        assert found == summary(failure)
        assert outcome in advice


def failures_worded_in_the_source():
    """Each `Failure(Cause.X, words="...")`, with a made-up value for what an f-string fills in."""
    texts = (path.read_text() for path in Path(fitserve.__file__).parent.rglob("*.py"))
    for node in chain.from_iterable(ast.walk(ast.parse(text)) for text in texts if "Failure(Cause." in text):
        if not isinstance(node, ast.Call) or not ast.unparse(node).startswith("Failure(Cause."):
            continue
        words = next((keyword.value for keyword in node.keywords if keyword.arg == "words"), None)
        if isinstance(words, ast.Constant | ast.JoinedStr):
            parts = getattr(words, "values", [words])
            text = "".join(part.value if isinstance(part, ast.Constant) else "x" for part in parts)
            yield Failure(Cause[node.args[0].attr], words=text)


def test_every_failure_that_the_source_words_is_read_back(caplog):
    failures = list(failures_worded_in_the_source())
    assert HUNG in failures
    for failure in failures:
        MODEL.restart(failure)
        found = explain([TextFormatter().format(caplog.records[-1])]).failure
        has_no_name = failure.cause in (Cause.UNKNOWN, Cause.NONE)
        assert found.cause in ((Cause.UNKNOWN, Cause.NOT_MEMORY) if has_no_name else (failure.cause,)), failure
    for words in WORKER_TROUBLES:
        assert words in Path(fitserve.worker.process.__file__).read_text()


def test_json_gives_the_size_to_the_byte_and_text_to_the_mebibyte(caplog):
    fall_back(replace(NO_CACHE, bytes=SIZE - 5))
    (record,) = caplog.records
    assert [explain([form.format(record)]).failure.bytes for form in (JsonFormatter(), TextFormatter())] == [
        SIZE - 5,
        SIZE,
    ]


@pytest.mark.parametrize(
    ("cause", "reason", "wanted"),
    [
        (Cause.ESTIMATE, "to fit in RAM", "Nothing failed"),
        (Cause.HEAD, "the head cannot be used: odd", "--no-mtp"),
        (Cause.DRAFT, "an earlier attempt failed", "--draft"),
    ],
)
def test_what_a_plan_gives_up_is_told_with_its_cause(cause, reason, wanted, read):
    plan = SimpleNamespace(changes=[Change("context", 92928, 60416, reason)], settings=AFTER)
    MODEL.planned(plan, caused_by(cause, BEFORE, AFTER, 0), METER)
    load()
    found, advice = read()
    assert found == (cause, None, None)
    assert wanted in advice
    assert "context 92,928 -> 60,416" in advice


def test_every_named_setting_that_the_last_plan_lowered_is_told(read):
    for context in (70144, 60416):
        after = replace(BEFORE, context=context, kv_type="q8_0")
        changes = [
            Change("context", 92928, context, "to fit in RAM"),
            Change("kv_type", "f16", "q8_0", "to fit in RAM"),
        ]
        plan = SimpleNamespace(changes=changes, settings=after)
        MODEL.planned(plan, caused_by(Cause.ESTIMATE, BEFORE, after, 0), METER)
        load()
    _, advice = read()
    assert "(context 92,928 -> 60,416, kv_type f16 -> q8_0)" in advice


@pytest.mark.parametrize(
    ("failure", "cause", "wanted"),
    [
        (HUNG, Cause.UNKNOWN, "--hang-seconds"),
        (
            Failure(Cause.UNKNOWN, words="the worker was killed, with no sign of memory pressure"),
            Cause.UNKNOWN,
            "SIGKILL",
        ),
        (Failure(Cause.UNKNOWN, words="the worker exited with signal SIGABRT."), Cause.UNKNOWN, "crashed"),
        (Failure(Cause.UNKNOWN, words=BUILT_ELSEWHERE), Cause.NOT_MEMORY, "this CPU lacks"),
        (Failure(Cause.UNKNOWN, words="/m/a.gguf was overwritten"), Cause.NOT_MEMORY, "file changed"),
        (Failure(Cause.UNKNOWN, words="the worker exited with status 1. ImportError: x"), Cause.NOT_MEMORY, "Install"),
    ],
)
def test_a_worker_that_did_not_lack_memory_gets_advice_of_its_own(failure, cause, wanted, read):
    MODEL.restart(failure)
    found, advice = read()
    assert found == (cause, None, None)
    assert wanted in advice
    assert "--context" not in advice


@pytest.mark.parametrize("content", [None, b"", b"junk" * 9, b"GGUF\x03\0\0\0\x01", b"<!DOCTYPE html>"])
def test_a_bad_file_is_not_memory_whatever_its_name(content, read, tmp_path):
    path = tmp_path / "oom-killer.gguf"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError) as refusal:
        read_header(path)
    say(logging.ERROR, refusal.value, event="failed")
    found, advice = read()
    assert found == (Cause.NOT_MEMORY, None, None)
    assert "--context" not in advice


def test_a_healthy_log_shows_no_failure(read):
    logging.getLogger("fitserve.engine").debug("%s", CUDA.splitlines()[0])  # a trial allocation
    MODEL.slow_paths(["CUDA0 has no room for the driver's context (about 500 MiB) and the margin, so it is left alone"])
    say(logging.WARNING, "not using the node a:1: failed to connect to a:1")
    MODEL.lessons_dropped()
    load()
    say(logging.INFO, "ready at http://127.0.0.1:8080", event="ready")
    say(logging.INFO, "steering (local): load x, failed with 404 model_not_found", event="steering", error="no")
    for status, error in ((200, None), (400, "invalid_request"), (401, "invalid_api_key"), (429, "queue_full")):
        request(status, error)
    say(logging.INFO, "stopping", event="stopping")
    assert read(then="llm-1 exited with code 137\n")[0] == (Cause.NONE, None, None)


def test_lessons_of_an_earlier_run_are_no_failure_of_this_one(read):
    MODEL.inherited(caused_by(Cause.KV_CACHE, BEFORE, AFTER, 0))
    load()
    found, advice = read()
    assert found == (Cause.NONE, None, None)
    assert "fitserve history" in advice


@pytest.mark.parametrize(
    "quoted", [" ".join(ABORT.split()), "10:00:01 error: m: the worker hung", ", request 1; context_length_exceeded: "]
)
def test_what_a_refusal_quotes_of_its_client_is_passed_over(quoted, read):
    refuse(400, "invalid_request", f"`{quoted}` is no role")
    assert read()[0] == (Cause.NONE, None, None)


def test_a_prompt_that_is_too_long_counts_only_if_the_server_had_no_failure(read):
    refuse(400, "context_length_exceeded", "Shorten the prompt.")
    found, advice = read()
    assert found == (Cause.CONTEXT_EXCEEDED, None, None)
    assert "raise --context" in advice
    fall_back(NO_CACHE)
    refuse(400, "context_length_exceeded", "Shorten the prompt.")
    assert read(needs_lines=True)[0] == summary(NO_CACHE)


def test_a_503_tells_the_cause_where_the_failures_own_line_is_gone(read):
    refuse(503, "model_unavailable", "The model m is not available: it was unloaded")
    assert read()[0] == (Cause.NONE, None, None)
    refuse(503, "model_unavailable", f"The model m is not available: {in_words(NO_CACHE)}")
    assert read(needs_lines=True)[0] == summary(NO_CACHE)


def test_a_bug_is_called_one(read):
    try:
        raise KeyError("role")
    except KeyError as error:
        as_api_error(error, "ab12")
    request(500, "internal_error")
    found, advice = read()
    assert found == (Cause.NOT_MEMORY, None, None)
    assert "a bug of its own" in advice


def test_another_models_load_is_no_recovery(read):
    OTHER.failed(why_hopeless([Setback(Failure(Cause.NOT_MEMORY, words="odd"))]))
    load()
    say(logging.INFO, "ready at http://127.0.0.1:8080", event="ready")
    assert read()[0] == (Cause.NOT_MEMORY, None, None)
    assert read()[1].startswith("fitserve gave up on other.")
    fall_back(NO_CACHE)
    assert read()[0] == summary(NO_CACHE)
    assert "gave up on other" in read()[1]
    load(OTHER)
    assert "gave up" not in read()[1]
    assert "recovered" not in read()[1]


def test_a_kill_of_the_whole_server_outweighs_what_it_had_recovered_from(read):
    fall_back(NO_CACHE)
    load()
    assert read(then="sshd: error: the key is torn\n")[0] == summary(NO_CACHE)
    assert read(then="llm.service: Failed with result 'oom-kill'.\n")[0] == (Cause.OOM_KILLED, "CPU", None)


def test_the_engines_lines_count_where_fitserve_has_said_nothing_yet(caplog):
    caplog.set_level(logging.DEBUG, "fitserve")
    for line in ABORT.splitlines():
        logging.getLogger("fitserve.engine").debug("%s", line)
    for formatter in (TextFormatter(), JsonFormatter()):
        failure, _ = explain(f"{formatter.format(record)}\n" for record in caplog.records)
        assert summary(failure) == (Cause.RUNTIME_OOM, "CUDA2", None)


def test_a_long_log_takes_constant_memory(caplog):
    caplog.set_level(logging.INFO, "fitserve")
    fall_back(NO_CACHE)
    request(200)
    failed, served = (f"{TextFormatter().format(record)}\n" for record in caplog.records)
    explain([failed])  # compiles the rules
    tracemalloc.start()
    explanation = explain(chain([failed], repeat((" " * 2000 + served) * 100, 60)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary(explanation.failure) == summary(NO_CACHE)
    assert peak < 4 * MiB


PARTS = [
    *("10:00:01 ", "warning: ", "error: ", "debug: ", "fitserve: ", "m: ", "; ", '"', "\\", "\\ud800", "\\u001b", "\n"),
    *("fallback (kv_cache): ", "a 1 -> \x1b2", "loaded in 1", "nothing fits: ", "What would help: ", "/v1 500 "),
    *('{"level": "error", "event": "failed", "message": "', '", "device": "', '", "bytes": 9', ", " * 3000),
]


@settings(deadline=None)
@given(st.lists(st.sampled_from(PARTS) | st.text(st.characters()), max_size=30))
def test_any_jumble_gives_short_printable_text(chunks):
    failure, advice = explain(chunks)
    text = f"{failure.words}{failure.device}{advice}"
    assert len(text) < 12000
    assert text.replace("\n", "").isprintable()
