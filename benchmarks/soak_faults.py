"""The faults of the soak, and an operator's actions.

Each method of `Faults` commits one, and returns once the server has got over it.
"""

import contextlib
import os
import random
import signal
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests import rig
from tests.rig import hostile
from tests.rig.server import Server, wait_until

GPU_MIB = 400  # holds one of the two models
MODELS = ("a", "b")
COUNTER = "tiny-counting"  # a third, which says n + 1 after n and reads thousands of tokens in a moment
PATIENCE = 240
MIB = 2**20


class Faults:
    def __init__(self, server: Server, folder: Path, rng: random.Random) -> None:
        self.model = MODELS[0]  # the one that clients ask for
        self.open = threading.Event()  # clients wait while it is clear
        self._server, self._folder, self._rng = server, folder, rng
        self.open.set()

    def kill(self) -> None:
        with self._until_loaded_again():
            self._signal(signal.SIGKILL)

    def two_kills(self) -> None:
        self.kill()
        self.kill()

    def freeze(self) -> None:
        with self._until_loaded_again():
            self._signal(signal.SIGSTOP)

    def wedged_decode(self) -> None:
        """Block a step as a stuck driver would, with a pipe in place of a file that the simulated GPU reads."""
        os.mkfifo(pipe := self._folder / "pipe")
        with self._until_loaded_again():
            pipe.replace(self._folder / "SIM0.hidden")
            self._wait(lambda: self._status()["stalled"])
            rig.set_hidden(self._folder, 0)

    def squeeze(self) -> None:
        with self._until_loaded_again():
            rig.set_hidden(self._folder, GPU_MIB - 100)
        rig.set_hidden(self._folder, 0)
        self.until_on_first_settings()

    def brief_squeeze(self) -> None:
        with self._until_loaded_again():
            restarts = self._status()["worker_restarts"]
            rig.set_hidden(self._folder, GPU_MIB)
            self._wait(lambda: self._status()["worker_restarts"] > restarts)
            rig.set_hidden(self._folder, 0)
        self.until_on_first_settings()

    def swap(self) -> None:
        self.model = self._other
        self._wait(lambda: self._status()["requests_running"])

    def kill_in_a_swap(self) -> None:
        self.model = self._other
        time.sleep(self._rng.uniform(0, 2))  # so that it falls in the drain, the plan or the load
        self._signal(signal.SIGKILL)
        self._wait(lambda: self._status()["requests_running"])

    def stalled_reader(self) -> None:
        body = {"model": self.model, "prompt": "Hi", "max_tokens": 250, "ignore_eos": True, "stream": True}
        with hostile.raw_request(self._server.port, "/v1/completions", body | {"logprobs": 20, "n": 2}):
            self.swap()

    def failed_grow(self) -> None:
        context = self._status()["effective"]["context"]
        with ThreadPoolExecutor(1) as pool, self._until_loaded_again():
            body = {"model": self.model, "prompt": [100] * (context + 500), "max_tokens": 1}
            link = pool.submit(hostile.raw_request, self._server.port, "/v1/completions", body)
            self._wait(lambda: self._status()["attempts"][-1]["settings"]["context"] > context, pause=0)
            while (latest := self._status()["attempts"][-1])["settings"]["context"] > context:
                if latest["outcome"] == "loaded":  # too quick to be hit
                    break
                if latest["outcome"] == "loading":
                    self._signal(signal.SIGSEGV)
            link.result().close()
        self.until_on_first_settings()

    def growth_in_mid_answer(self) -> None:
        """On the third model, under a limit that leaves it a short context. Shorter answers run beside the long one."""
        with self._lull(), ThreadPoolExecutor(4) as pool:
            self._steer("/models/unload", model=self.model)
            self._steer("/limits", max_vram="12MiB")
            self._steer("/models/load", model=COUNTER)
            before = self._status(COUNTER)
            lengths = [before["effective"]["context"] - self._rng.randrange(1, 100), 40, 50, 60]
            list(pool.map(self._count_on, lengths))
            after = self._status(COUNTER)
            assert after["effective"]["context"] > before["effective"]["context"], "the context did not grow"
            assert after["recomputed_tokens"] == before["recomputed_tokens"], "a prompt was read again"
            self._steer("/models/unload", model=COUNTER)
            self._steer("/limits", max_vram=None)

    def deep_schema(self) -> None:
        self._post("/v1/completions", prompt="Hi", response_format=hostile.schema_format(hostile.chain_of_references()))

    def long_word(self) -> None:
        self._post("/tokenize", content=hostile.LONG_WORD * 20)

    def huge_word(self) -> None:
        self._post("/v1/completions", prompt="a" * (16 * MIB))

    def stalled_uploads(self) -> None:
        with contextlib.ExitStack() as links:
            for _ in range(12):
                links.enter_context(
                    hostile.raw_request(self._server.port, "/v1/completions", bytes(62 * MIB), withhold=9)
                )

    def silent_connections(self) -> None:
        with contextlib.ExitStack() as links:
            for _ in range(500):
                links.enter_context(socket.create_connection(("127.0.0.1", self._server.port)))
            self.kill()

    def slow_template(self) -> None:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda _: self._post("/v1/chat/completions", 2, messages=hostile.many_turns()), range(6)))

    def replaced_file(self) -> None:
        """Replace the model's file in a lull, since an answer under way would rightly end in an error."""
        with self._lull():
            hostile.with_recursing_tokenizer(self._folder / f"{self.model}.gguf")
            self.kill()

    def unreadable_ledger_row(self) -> None:
        with contextlib.closing(sqlite3.connect(self._folder / "state/ledger.sqlite3", timeout=30)) as ledger, ledger:
            ledger.execute(
                "INSERT INTO attempts (scope, model, engine, attempt, lessons, fallbacks)"
                " SELECT DISTINCT scope, model, engine, '{}', '{}', '[]' FROM attempts"
            )
        self.swap()

    def unload(self) -> None:
        """Unload the model, which the clients' next requests load again."""
        with self._until_loaded_again():
            self._steer("/models/unload", model=self.model)

    def unload_and_load(self) -> None:
        """Unload and load in a lull, so that the card can be seen empty."""
        with self._lull():
            for model in MODELS:
                self._steer("/models/unload", model=model)
            assert not rig.held_mib(self._folder), "unloaded models hold memory on the card"
            assert self._server.ready(), "/readyz fails while the models are unloaded"
            self._steer("/models/load", model=self.model)
            assert self._status()["state"] == "ready", "a load returned before its model served"

    def load_the_other(self) -> None:
        """Load the other model. That evicts the one that the clients use, which must come back."""
        with self._until_loaded_again():
            self._steer("/models/load", model=self._other)

    def limit(self) -> None:
        fallbacks = self._status()["fallbacks"]
        with self._limited():
            assert self._status()["fallbacks"] == fallbacks, "a limit was counted as a fallback"

    def kill_under_a_limit(self) -> None:
        with self._limited():
            self.kill()

    def swap_under_a_limit(self) -> None:
        with self._limited():
            self.swap()

    def until_on_first_settings(self) -> None:
        self._wait(lambda: (status := self._status())["effective"] == status["requested"] and not status["degraded"])

    @property
    def _other(self) -> str:
        return next(model for model in MODELS if model != self.model)

    def _post(self, path: str, seconds: float = PATIENCE, **body: object) -> None:
        with contextlib.suppress(httpx.TimeoutException):
            response = self._server.http.post(path, json={"model": self.model, "max_tokens": 2} | body, timeout=seconds)
            if response.status_code not in (200, 400):
                raise AssertionError(f"{path} answered {response.status_code}: {response.text[:200]}")

    def _count_on(self, length: int) -> None:
        prompt = [*self._rng.choices(range(20, 256), k=length - 1), 20]
        body = {"model": COUNTER, "prompt": prompt, "n_predict": 200, "temperature": 0, "return_tokens": True}
        answer = self._server.http.post("/completion", json=body, timeout=PATIENCE).json()
        assert answer.get("tokens") == list(range(21, 221)), f"it lost count: {answer}"

    def _steer(self, path: str, **body: object) -> None:
        response = self._server.http.post(path, json=body, timeout=PATIENCE)
        assert response.status_code == 200, f"{path} answered {response.status_code}: {response.text[:200]}"

    def _signal(self, number: int) -> None:
        with contextlib.suppress(psutil.Error, IndexError):
            self._rng.choice(self._server.workers()).send_signal(number)

    def _statuses(self) -> list[dict]:
        return self._server.status()["models"]

    def _status(self, name: str | None = None) -> dict:
        return next(model for model in self._statuses() if model["id"] == (name or self.model))

    def _wait(self, holds, pause: float = 0.05) -> None:
        wait_until(lambda: time.sleep(pause) or holds(), PATIENCE)

    @contextlib.contextmanager
    def _lull(self):
        self.open.clear()
        time.sleep(0.5)
        self._wait(
            lambda: not any(model["requests_running"] or model["requests_waiting"] for model in self._statuses())
        )
        yield
        self.open.set()

    @contextlib.contextmanager
    def _limited(self):
        """Limit the card to less than the model holds, and lift the limit afterwards."""
        with self._until_loaded_again():
            most = int(rig.held_mib(self._folder) * self._rng.uniform(0.5, 0.8))
            self._steer("/limits", max_vram=f"{most}MiB")
        yield
        assert (held := rig.held_mib(self._folder)) <= most, f"the card holds {held} MiB under a limit of {most}"
        self._steer("/limits", max_vram=None)
        self.until_on_first_settings()

    @contextlib.contextmanager
    def _until_loaded_again(self):
        self._wait(lambda: self._status()["state"] == "ready" and len(self._server.workers()) == 1)
        loads = self._status()["load_attempts"]["loaded"]
        yield
        self._wait(lambda: (status := self._status())["load_attempts"]["loaded"] > loads and status["state"] == "ready")


FAULTS = tuple(name for name, value in vars(Faults).items() if callable(value) and not name.startswith(("_", "until")))
