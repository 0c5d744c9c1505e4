"""What is plainly not about memory, or not known to be, never gets advice on memory."""

import re

import pytest

from fitserve.diagnosis.explanation import explain
from fitserve.diagnosis.rules.not_memory import PLAIN_ERRORS, plain_error_in
from fitserve.fit.causes import Cause
from tests.diagnosis.failure_logs import ABORT, CONTEXT, CUDA, NO_CACHE, NO_MODEL, SERVING, START, TERMINATED
from tests.diagnosis.server_logs import HEALTHY_LINES, REFUSED, STRAY_ERRORS
from tests.diagnosis.test_diagnosis import CASES
from tests.diagnosis.wrappings import KEEPERS, WRAPPINGS

ON_MEMORY = re.compile(r"[Ll]ower|--(?:context|ubatch|gpu-layers|kv-type|margin|max-ram|parallel)|num_ctx|quantization")
TRACEBACK = 'Traceback (most recent call last):\n  File "/app/run.py", line 9, in <module>\n    main()\n'
PORT_IN_USE = "start: couldn't bind HTTP server socket, hostname: 0.0.0.0, port: 8080"

# A log, and a word of the advice that it should get.
PLAIN = [
    (PORT_IN_USE + "\nmain: exiting due to HTTP server error", "holds the port"),
    ("Error: listen tcp 127.0.0.1:11434: bind: address already in use", "holds the port"),
    ("docker: Error response from daemon: Bind for 0.0.0.0:8080 failed: port is already allocated.", "holds the port"),
    (TRACEBACK + "OSError: [Errno 98] Address already in use", "holds the port"),
    ("failed to open GGUF file '/m/a.gguf' (No such file or directory)\nfailed to load model", "Check its path"),
    ("Error: pull model manifest: file does not exist", "Check its path"),
    (TRACEBACK + "ValueError: Model path does not exist: /m/memory-7b.gguf", "Check its path"),
    ("bash: ./llama-server: No such file or directory", "Check its path"),
    ("bash: ./llama-server: Permission denied", "Access was refused"),
    ("Error: mkdir /usr/share/ollama: permission denied", "Access was refused"),
    (NO_MODEL + "failed to open /m/a.gguf: Permission denied", "Access was refused"),
    ("Error: write /usr/share/ollama/.ollama/blobs/sha256-1-partial: no space left on device", "disk is full"),
    ("accept: Too many open files", "ulimit"),
    ("./llama-server: error while loading shared libraries: libcudart.so.13: No such file or directory", "Install"),
    (TRACEBACK + "ModuleNotFoundError: No module named 'llama_cpp'", "Install"),
    (TRACEBACK + "KeyError: 'role'", "Python exception"),
    (TRACEBACK + "jinja2.exceptions.TemplateError: roles must alternate", "chat template"),
    (SERVING + REFUSED + "Failed to parse the chat template", "chat template"),
    ("terminate called after throwing\n  what():  this template is not supported\nAborted (core dumped)", "template"),
    (NO_MODEL + "unknown model architecture: 'newest'", "Update the engine"),
    (NO_MODEL + "tensor 'output.weight' data is not within the file bounds", "Get it again"),
    ("error: invalid argument: --fast", "--help"),
    ("Error: unknown flag: --ctx", "--help"),
    ("Illegal instruction (core dumped)", "CPU"),
    ("CUDA error: no kernel image is available for execution on the device", "driver"),
    ("curl: (6) Could not resolve host: example.org", "network"),
    ("download: error: Failed to connect to example.org:443", "network"),
    ('Error: pull model manifest: Get "https://example.org/v2": dial tcp: lookup example.org: no such host', "network"),
    (CONTEXT + CUDA + NO_CACHE + START + PORT_IN_USE, "holds the port"),
    ("10:00:01 error: Request ab12 met a bug in fitserve\n" + TRACEBACK + "ValueError: odd", "Report it"),
    ("error: /m/a.gguf was overwritten", "rename"),
]


@pytest.mark.parametrize(("log", "wanted"), PLAIN)
def test_a_plain_error_is_not_memory_and_gets_its_own_advice(log, wanted):
    for name in ("bare", "journal", "colour", "compose"):
        failure, advice = explain(map(WRAPPINGS[name], log.splitlines()))
        assert (failure.cause, failure.device, failure.bytes) == (Cause.NOT_MEMORY, None, None), name
        assert wanted in advice, name
        assert not ON_MEMORY.search(advice)


def test_every_kind_of_plain_error_is_tried():
    assert {plain_error_in(log) for log, _ in PLAIN} == set(PLAIN_ERRORS)


@pytest.mark.parametrize("line", STRAY_ERRORS)
def test_an_error_that_no_rule_knows_gets_no_advice_on_memory(line):
    failure, advice = explain([SERVING, line])
    assert failure.cause in (Cause.UNKNOWN, Cause.NOT_MEMORY)
    assert not ON_MEMORY.search(advice)


@pytest.mark.parametrize(
    "log",
    [
        TRACEBACK + "ValueError: Failed to create llama_context",
        TRACEBACK + "torch.OutOfMemoryError: CUDA out of memory while reading the template",
        "load: error: permission denied for the notes\nSegmentation fault (core dumped)",
        'level=ERROR msg="health" error="dial tcp 127.0.0.1:4100: connect: connection refused"',
        TERMINATED + 'exit status 2"',
        "main: the hook failed with status 5",
    ],
)
def test_what_may_or_may_not_be_memory_stays_unknown(log):
    failure, advice = explain([log])
    assert failure.cause is Cause.UNKNOWN
    assert not ON_MEMORY.search(advice)


@pytest.mark.parametrize("noise", ["error: connection refused", "cleanup: error: no such file or directory"])
def test_a_plain_error_after_a_crash_does_not_hide_it(noise):
    assert explain([SERVING, ABORT, noise]).failure.cause is Cause.RUNTIME_OOM


def test_a_kill_after_a_failed_probe_is_not_for_memory():
    log = "Warning Unhealthy Liveness probe failed: timeout\nContainer llm failed liveness probe\nExit Code: 137\n"
    assert explain([log]).failure.cause is Cause.UNKNOWN


@pytest.mark.parametrize(("log", "expected"), CASES)
def test_another_programs_log_is_not_taken_for_fitserves(log, expected):
    for wrap in (WRAPPINGS["bare"], KEEPERS["syslog"], lambda line: f"2026/01/09 10:00:01 {line}\n"):
        failure, _ = explain(map(wrap, log.splitlines()))
        assert (failure.cause, failure.device, failure.bytes) == expected


def test_alarming_words_in_a_healthy_log_are_no_failure():
    assert {explain([SERVING, line]).failure.cause for line in HEALTHY_LINES} == {Cause.NONE}
