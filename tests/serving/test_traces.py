"""What a collector gets of a request whose worker is lost."""

from itertools import pairwise

import pytest

from tests import rig
from tests.rig.collector import attributes, collecting
from tests.rig.server import serve
from tests.serving.support import ALPHABET, kill_worker, read, stream

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"traceparent": f"00-{TRACE}-{CALLER}-01", "x-request-id": "order-17"}


def real(folder, env):
    return serve(rig.model("smollm2-135m"), "--threads=1", "--speculation=0", "-ub=64", folder=folder, env=env)


@pytest.mark.slow
def test_a_replayed_request_joins_the_callers_trace_and_shows_each_stage(tmp_path):
    with collecting() as collector:
        with real(tmp_path, collector.environment) as server:
            answer = stream(server, tokens=52, seed=7, extra_headers=HEADERS)
            assert read(answer, lambda: kill_worker(server)) == ALPHABET * 2
        request, *children = collector.spans  # the stop has sent them

    assert (request.name, request.parent_span_id.hex()) == ("text_completion smollm2-135m", CALLER)
    assert {(span.trace_id.hex(), span.parent_span_id) for span in children} == {(TRACE, request.span_id)}
    assert [span.name for span in children] == ["queue", "prefill", "decode", "replay", "load", "prefill", "decode"]
    stages = [span for span in children if span.name != "load"]
    assert all(one.end_time_unix_nano == after.start_time_unix_nano for one, after in pairwise(stages))
    assert stages[-1].end_time_unix_nano <= request.end_time_unix_nano
    assert [event.name for event in request.events] == ["crash"]
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "fitserve",
        "gen_ai.request.model": "smollm2-135m",
        "gen_ai.request.max_tokens": 52,
        "gen_ai.request.seed": 7,
        "gen_ai.usage.input_tokens": 52,
        "gen_ai.usage.output_tokens": 52,
        "gen_ai.response.finish_reasons": ["length"],
        "fitserve.request_id": "order-17",
    }
    assert {name: attributes(request).get(name) for name in expected} == expected
    assert b"a b c" not in collector.raw


@pytest.mark.slow
def test_a_fallback_in_mid_answer_is_an_event_with_its_cause(tmp_path):
    with collecting() as collector:
        with real(tmp_path, collector.environment | rig.gpu_environment("2048", tmp_path, hollow=False)) as server:
            assert read(stream(server, tokens=52), lambda: rig.set_hidden(tmp_path, 1760)) == ALPHABET * 2
        request, *children = collector.spans

    events = {(event.name, attributes(event)["fitserve.cause"]) for event in request.events}
    assert events >= {("crash", "runtime_oom"), ("fallback", "runtime_oom")}
    assert attributes(request)["fitserve.degraded"]
    assert {"replay", "load"} <= {span.name for span in children}
