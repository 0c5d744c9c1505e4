"""Check that /status, the metrics, the log and the ledger tell one story, and that the card bears it out."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from fitserve.fit.planner.reasons import differences, transition
from fitserve.fit.sizes import MiB
from fitserve.protocol.status import ModelStatus
from fitserve.supervisor.ledger import Ledger
from tests.rig.gpu import held_mib, tenant_mib
from tests.rig.server import Server, serve

SETTLE_SECONDS = 15
FRESH_SECONDS = 5
KEPT = 50  # attempts and happenings in /status
SLACK = 16 * MiB  # the driver rounds each buffer up

Claim = tuple[str, Any, Any]  # what is told, and two accounts of it


@contextlib.contextmanager
def serve_truthfully(*arguments: object, **options: Any) -> Iterator[Server]:
    """Like `serve`. A server that is still ready at the end must tell one story of all that it went through."""
    with serve(*arguments, **options) as server:
        yield server
        if server.ready():
            assert_one_story(server)


def assert_one_story(server: Server) -> None:
    """The views are read one after another, so they are given time to come to rest."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while disagreements := [
        f"{what}: {one} != {other}" for what, one, other in _Story(server).claims() if one != other
    ]:
        assert time.monotonic() < deadline, "\n".join([*disagreements, server.log()])
        time.sleep(0.1)


class _Story:
    def __init__(self, server: Server) -> None:
        self.models = msgspec.convert(server.status()["models"], list[ModelStatus])
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        self.samples = [sample for family in families for sample in family.samples]
        self.log, self.environment = server.log(), server.environment
        if self.log.startswith("{"):
            self.log = "\n".join(f" {msgspec.json.decode(line)['message']}" for line in self.log.splitlines())

    def claims(self) -> Iterator[Claim]:
        yield from self._requests()
        yield from self._memory()
        for model in self.models:
            for check in (self._metrics, self._log, self._fallbacks, self._history):
                yield from ((f"{model.id}: {what}", one, other) for what, one, other in check(model))

    def _metric(self, name: str, **labels: str) -> float:
        wanted = (sample for sample in self.samples if sample.name == f"fitserve_{name}")
        return sum(sample.value for sample in wanted if labels.items() <= sample.labels.items())

    def _requests(self) -> Iterator[Claim]:
        """On a server without keys, since a refused GET is counted and not logged."""
        logged = Counter(re.findall(r" (\d{3}) .*: \d+ tokens in \(", self.log))
        yield "requests in the metrics and the log", self._metric("requests_total"), logged.total()
        for status, count in logged.items():
            yield f"requests with {status}", self._metric("requests_total", status=status), count

    def _metrics(self, model: ModelStatus) -> Iterator[Claim]:
        def metric(name: str, **labels: str) -> float:
            return self._metric(name, model=model.id, **labels)

        for total in ("replays", "evictions", "worker_restarts"):
            yield total, metric(f"{total}_total"), getattr(model, total)
        for reason, count in model.refits.items():
            yield f"refits for {reason}", metric("refits_total", reason=reason), count
        yield "state", metric("model_state", state=model.state), 1
        yield "degraded", metric("degraded"), model.degraded
        yield "loads", metric("load_attempts_total"), sum(model.load_attempts.values())
        yield "fallbacks", metric("fallbacks_total"), sum(fallback.count for fallback in model.fallbacks)
        if model.effective:
            yield "context", metric("context_tokens", stage="effective"), model.effective.context

    def _log(self, model: ModelStatus) -> Iterator[Claim]:
        yield "loads in the log", self.log.count(f" {model.id}: loaded in "), model.load_attempts["loaded"]
        if len(model.happenings) < KEPT:
            kinds = Counter(happening.kind for happening in model.happenings)
            for kind, count in (model.refits | {"evicted": model.evictions}).items():
                yield f"{kind} in the timeline", kinds[kind], count
            for why, count in Counter(happening.why for happening in model.happenings).items():
                yield f"{why!r} in the log", f"{self.log}\n".count(f" {model.id}: {why}\n"), count
        if model.requested and model.effective:
            changed = {name for name, *_ in differences(model.requested, model.effective)}
            explained = {change.setting for change in model.changes if change.reason}
            yield "changes without a reason", changed - explained, set()

    def _fallbacks(self, model: ModelStatus) -> Iterator[Claim]:
        """Each is told by one attempt, or else was inherited, which counts once."""
        lines = [line for line in self.log.splitlines() if f" {model.id}: " in line]
        made = [fallback for attempt in model.attempts for fallback in attempt.fallbacks]
        for fallback in made:
            words = f"fallback ({fallback.cause})", transition(fallback.setting, fallback.before, fallback.after)
            yield f"{words} in the log", any(all(part in line for part in words) for line in lines), True
        inherited = "".join(line for line in lines if "keeping what earlier failures taught" in line)
        for fallback in model.fallbacks if len(model.attempts) < KEPT else ():
            told = sum((one.cause, one.setting) == (fallback.cause, fallback.setting) for one in made)
            as_inherited = rf"{fallback.setting} \S+( MiB)? -> \S+( MiB)? \({fallback.cause}\)"
            once_more = bool(re.search(as_inherited, inherited))
            yield f"{fallback} was told {told} times", told <= fallback.count <= told + once_more, True

    def _history(self, model: ModelStatus) -> Iterator[Claim]:
        entries = Ledger(Path(self.environment["FITSERVE_STATE_DIR"])).history() or []
        rows = {entry.attempt.started: entry.attempt for entry in entries if entry.model == model.id}
        kept = [attempt for attempt in model.attempts if attempt.started in rows]  # a crash takes over its load's row
        for attempt in kept:
            yield "an attempt in the ledger", rows[attempt.started], attempt
        if kept:
            yield "the latest attempt in the ledger", kept[-1], model.attempts[-1]

    def _memory(self) -> Iterator[Claim]:
        if any(model.state in ("loading", "recovering") for model in self.models) or not self.models:
            return
        for device in self.models[0].devices[:-1]:
            name, empty = device.name, device.free + device.unusable
            ours = self._metric("memory_bytes", device=name, stage="actual")
            ours += self._metric("overhead_bytes", device=name)
            yield f"memory on {name}", empty + device.other_programs + ours, max(ours, device.total)
            if (folder := self.environment.get("SIMGPU_DIR")) and (card := re.fullmatch(r"(?:SIM|CUDA)(\d+)", name)):
                visible = self.environment.get("CUDA_VISIBLE_DEVICES")
                index = int(visible.split(",")[int(card[1])] if visible else card[1])
                held, tenant = (mib_of(Path(folder), index) * MiB for mib_of in (held_mib, tenant_mib))
                if device.reading_age < FRESH_SECONDS and (ours or not device.reading_age):
                    off = abs(empty - max(0, device.total - held - tenant))
                    yield f"free memory on {name} is off by {off / MiB:.0f} MiB", off <= SLACK, True
                yield f"{name} is held while nothing is loaded", bool(held and not ours), False
