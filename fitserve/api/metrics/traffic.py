"""Metrics that are counted as things happen."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from fitserve.protocol.status import ModelStatus
from fitserve.supervisor.interface import Answer

WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)
LOAD_BUCKETS = (0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Traffic:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fitserve_{name}", meaning, ["model", *labels], registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"fitserve_{name}", meaning, ["model"], registry=registry, buckets=buckets)

        self.requests = counter(
            "requests_total",
            "Finished requests to models, and any that access control refused. A stream that failed has its error's "
            "status, and a client that left has 499.",
            "route",
            "status",
        )
        self.prompt_tokens = counter("prompt_tokens_total", "Prompt tokens, cached ones included.")
        self.cached_tokens = counter("prefix_cache_tokens_total", "Prompt tokens that were reused, not computed.")
        self.cache_hits = counter("prefix_cache_hits_total", "Prompts of which some was reused.")
        self.completion_tokens = counter("completion_tokens_total", "Generated tokens.")
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", WAIT_BUCKETS
        )
        self.time_per_token = histogram(
            "time_per_token_seconds", "Each finished answer's mean time between tokens.", TOKEN_BUCKETS
        )
        self.queue_time = histogram("queue_seconds", "How long an answer waited for a slot.", WAIT_BUCKETS)
        self.load_time = histogram("load_seconds", "How long each successful load took.", LOAD_BUCKETS)
        self._models: dict[str, ModelTraffic] = {}

    def of(self, model: str) -> "ModelTraffic":
        if model not in self._models:
            self._models[model] = ModelTraffic(self, model)
        return self._models[model]

    def count_request(self, model: str, route: str, status: int) -> None:
        self.requests.labels(model, route, status).inc()


class ModelTraffic:
    """One model's series, looked up once so that counting a token is cheap."""

    def __init__(self, traffic: Traffic, model: str) -> None:
        self.prompt_tokens = traffic.prompt_tokens.labels(model)
        self.completion_tokens = traffic.completion_tokens.labels(model)
        self.time_per_token = traffic.time_per_token.labels(model)
        self._cached_tokens = traffic.cached_tokens.labels(model)
        self._cache_hits = traffic.cache_hits.labels(model)
        self._time_to_first_token = traffic.time_to_first_token.labels(model)
        self._queue_time = traffic.queue_time.labels(model)
        self._load_time = traffic.load_time.labels(model)
        self._loads_seen = 0

    def count_prompt(self, answer: Answer, prompt_tokens: int) -> None:
        self.prompt_tokens.inc(prompt_tokens)
        self._cached_tokens.inc(answer.cached_tokens)
        self._cache_hits.inc(answer.cached_tokens > 0)

    def began(self, answer: Answer, seconds: float) -> None:
        self._time_to_first_token.observe(seconds)
        self._queue_time.observe(answer.queue_seconds or 0)

    def catch_up_on_loads(self, status: ModelStatus) -> None:
        """The status keeps only the latest loads, and a histogram must never shrink."""
        loads = status.load_attempts.get("loaded", 0)
        if loads < self._loads_seen:  # it left the folder of models and came back
            self._loads_seen = 0
        if loads > self._loads_seen:
            for seconds in status.load_seconds[self._loads_seen - loads :]:
                self._load_time.observe(seconds)
            self._loads_seen = loads
