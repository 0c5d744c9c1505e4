"""A reload, from the file to the workers, over stub workers."""

import asyncio
from dataclasses import replace

import pytest

from fitserve.config.load import load_config
from fitserve.planning import discovery
from fitserve.planning.discovery import Discovery
from fitserve.planning.spec import Policy
from fitserve.protocol.errors import BadInputError, UnavailableError, UnknownModelError
from fitserve.supervisor.fleet import Fleet
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.reload import Reloader
from tests.supervisor.stage import Stage, expected, on_a_loop, read_all, until


def entry(id, model="a", **keys):
    return f'[[models]]\nmodel = "./{model}"\nid = "{id}"\n' + "".join(f"{k} = {v!r}\n" for k, v in keys.items())


class Configured(Stage):
    """The stage, with its models from a file."""

    def __init__(self, folder, monkeypatch, text):
        super().__init__(folder, {"a": {}, "b": {}})
        locators = {str(folder / spec.id): spec.locate for spec in self.fleet.entries}
        locators[str(folder / "gone")] = self._spec("gone").locate
        (folder / "gone").unlink()

        class Locator(discovery.Locator):
            def __init__(self, model, policy):
                super().__init__(model, policy)
                self.spec = replace(self.spec, locate=locators[str(folder / model.model.rpartition("/")[2])])

        monkeypatch.setattr(discovery, "Locator", Locator)
        self._write(text)
        found = Discovery(replace(Policy.of(self._read()), worker_command=(str(folder),), speeds_folder=None))
        self.fleet = Fleet(found.read(), found.policy, Ledger(folder / "state"))
        self.arbiter = self.fleet._arbiter
        self._reloader = Reloader(self.fleet, found, self._read)
        self.keys = None

    def _write(self, text):
        (self.folder / "c.toml").write_text(f"prompt_cache = 0\n{text}")

    def _read(self):
        return load_config({"config": str(self.folder / "c.toml")}, {})

    async def reload(self, text):
        self._write(text)
        return await self._reloader.reload(
            lambda config: setattr(self, "keys", tuple(key.secret for key in config.api_keys))
        )

    async def system_of(self, name):
        async with self.fleet.lease(name) as model:
            return model.preset.system

    def pid(self, model="a"):
        return self.life(model).snapshot.worker.pid


@pytest.fixture
def start(tmp_path, monkeypatch):
    return lambda text: Configured(tmp_path, monkeypatch, text)


@on_a_loop
async def test_presets_come_change_and_go_without_a_load(start):
    async with start(entry("a", system="A") + entry("poet", system="B")) as stage:
        await stage.ready()
        pid = stage.pid()
        done = await stage.reload(entry("new", system="C") + entry("poet", system="D", top_k=1))
        assert (done.added, done.removed, done.changed) == (["new"], ["a"], ["poet: system, top_k"])
        assert [await stage.system_of(name) for name in ("new", "poet")] == ["C", "D"]
        with pytest.raises(UnknownModelError):
            await stage.system_of("a")
        assert (stage.states(), stage.pid(), stage.status("new").load_attempts["loaded"]) == ({"new": "ready"}, pid, 1)


@on_a_loop
async def test_new_settings_come_by_a_refit_and_an_answer_goes_on(start):
    async with start(entry("a", context=8192)) as stage:
        await stage.ready()
        async with stage.answer(tokens=3000) as answer:
            done = await stage.reload(entry("a", context=4096, parallel=2))
            assert await read_all(answer) == expected([1], 3000)
        status = stage.status()
        assert (status.effective.context, status.effective.parallel, status.degraded) == (4096, 2, False)
        assert done.changed == ["a: context, parallel"]


@on_a_loop
async def test_other_files_are_loaded_once_the_running_answers_have_ended(start):
    async with start(entry("a")) as stage:
        await stage.ready()
        (stage.folder / "b").write_text("2")
        async with stage.fleet.lease("a"):
            reloading = asyncio.create_task(stage.reload(entry("a", "b")))
            await until(lambda: stage.states() == {"a": "unloading"})
        assert (await reloading).success and stage.states() == {"a": "ready"}
        async with stage.answer() as answer:
            assert await read_all(answer) == expected([1], 5, stride=2)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (entry("a", system="B") + "contxt = 1", "did you mean context"),
        (entry("a", system="B") + entry("b", "gone"), "does not exist"),
        ("default_model = 'c'\n" + entry("a", system="B"), "names no model of this server"),
        ("", "names no model"),
        (entry("a", system="B", context=131072, pin=["context", "gpu_layers", "kv_type"]), "new settings"),
        ("max_vram = '1MiB'\nmax_ram = '1MiB'\n" + entry("a", system="B"), "max_vram"),
    ],
)
@on_a_loop
async def test_a_bad_file_changes_nothing(start, text, why):
    async with start(entry("a", system="A")) as stage:
        settings = await stage.ready()
        with pytest.raises(BadInputError, match=why):
            await stage.reload(f"api_key = 'new'\n{text}")
        assert (await stage.system_of("a"), stage.keys, stage.status().effective) == ("A", None, settings)


@on_a_loop
async def test_what_needs_a_restart_is_named_each_time_and_keys_are_never_turned_off(start):
    async with start("api_key = 'old'\n" + entry("a", load="demand")) as stage:
        assert (await stage.reload("api_key = 'new'\n" + entry("a", load="demand"))).changed == ["api_key"]
        for _ in range(2):
            done = await stage.reload("port = 1\n" + entry("a", load="demand"))
            assert (done.needs_restart, done.changed, stage.keys) == (["port", "api_key"], [], ("new",))


@on_a_loop
async def test_a_model_that_is_removed_unloads_and_one_that_loads_at_start_loads(start):
    async with start(entry("a")) as stage:
        await stage.ready()
        assert (await stage.reload(entry("b", "b", load="start", context=4096))).success
        await until(lambda: stage.states() == {"b": "ready"})
        assert stage.life("b").idle.limit == float("inf")


@on_a_loop
async def test_a_failed_model_is_tried_at_once_under_its_corrected_settings(start):
    async with start(entry("a", load="demand", context=131072, pin=["context", "gpu_layers", "kv_type"])) as stage:
        with pytest.raises(UnavailableError):
            await stage.ask()
        await stage.reload(entry("a", load="demand", context=4096))
        await stage.ask()
