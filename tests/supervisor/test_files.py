"""The model's file changes under a running server."""

import signal

import pytest

from fitserve.protocol.errors import ContextExceededError, ModelChangedError
from tests.rig.files import replace
from tests.supervisor.stage import Stage, expected, on_a_loop, read_all, until


@on_a_loop
async def test_loaded_weights_serve_on_and_no_answer_goes_on_with_others(tmp_path, caplog):
    async with Stage(tmp_path, comeback_seconds=0.02) as stage:
        await stage.ready()
        async with stage.answer(tokens=50_000) as answer:
            replace(tmp_path / "a", 3)
            await until(lambda: "go on serving until the next load" in caplog.text)
            said = [token.id for token in await answer.read()]
            stage.signal(signal.SIGKILL)
            with pytest.raises(ModelChangedError):
                while True:
                    said += [token.id for token in await answer.read()]
        assert said == expected([1], len(said))
        await stage.ask()
        assert "loading what is there now" in caplog.text


@on_a_loop
async def test_a_file_that_is_overwritten_in_place_is_loaded_anew_and_teaches_nothing(tmp_path):
    async with Stage(tmp_path, comeback_seconds=0.02) as stage:
        first = await stage.ready()
        (tmp_path / "a").write_text("13")
        await until(lambda: stage.status().load_attempts["loaded"] == 2)
        await stage.ask()
        assert (stage.status().effective, stage.status().fallbacks) == (first, ())


@on_a_loop
async def test_a_file_that_is_replaced_in_mid_load_is_not_served_under_the_old_plan(tmp_path):
    stage = Stage(tmp_path)
    loading = stage.arm("load", "wait")
    async with stage:
        await until(lambda: not loading.exists())
        replace(tmp_path / "a", 3)
        stage.open_gate()
        await stage.ask()


@on_a_loop
async def test_a_model_whose_file_is_gone_makes_no_refit_that_it_could_not_undo(tmp_path):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        (tmp_path / "a").unlink()
        with pytest.raises(ContextExceededError):
            await stage.ask([1] * 70_000)
        async with stage.answer() as answer:
            assert await read_all(answer) == expected([1], 5)
