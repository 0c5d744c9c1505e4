"""A conversation outlives each way in which a worker can go."""

from tests import rig
from tests.rig.server import serve, wait_until


class Conversation:
    def __init__(self, model="any"):
        self._model, self._messages, self._length = model, [], 0

    def go_on(self, server):
        """The share of the last prompt that was not read again."""
        self._messages.append({"role": "user", "content": f"Note {len(self._messages)}: " + "rain and snow, " * 100})
        usage = server.client.chat.completions.create(model=self._model, messages=self._messages, max_tokens=1).usage
        self._messages.append({"role": "assistant", "content": "Noted."})
        before, self._length = self._length, usage.prompt_tokens
        return usage.prompt_tokens_details.cached_tokens / (before or 1)


def test_across_a_crash_a_refit_an_eviction_and_a_restart(tmp_path):
    models = rig.model("llama3-8b"), rig.model("qwen35-9b-1m")
    flags = *models, "--load=demand", "--threads=1", "--disk-cache=2GiB", "--kv-type=q8_0", "-ub=64"
    options = {"folder": tmp_path, "env": rig.gpu_environment("7000", tmp_path, hollow=True)}
    talk, other = Conversation("llama3-8b"), Conversation("qwen35-9b-1m")
    with serve(*flags, **options) as server:
        assert talk.go_on(server) == 0
        wait_until(lambda: list((tmp_path / "state").glob("conversations/*.conversation")))
        for worker in server.workers():
            worker.kill()
        assert talk.go_on(server) > 0.95

        context = server.status()["models"][0]["effective"]["context"]
        server.client.completions.create(model="llama3-8b", prompt=[5] * (context + 1), max_tokens=1)
        assert server.metric("refits_total") == 1 and talk.go_on(server) > 0.95

        assert other.go_on(server) == 0 and server.metric("evictions_total") == 1
        assert talk.go_on(server) > 0.95
    with serve(*flags, **options) as server:
        assert talk.go_on(server) > 0.95 and other.go_on(server) > 0.95
        assert "warning" not in server.log().replace("warning: llama3-8b: context", "")
