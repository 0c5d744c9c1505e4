"""`fitserve reload` on a real server."""

import json

import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig.server import serve

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]


def test_keys_presets_and_settings_change_while_an_answer_goes_on(tmp_path):
    def write(context, system, key):
        entries = (f'[[models]]\nmodel = "{rig.model("smollm2-135m")}"\nid = "{name}"\n' for name in ("terse", "poet"))
        top = f'threads = 1\nadmin_key = "boss"\napi_key_file = "keys"\ncontext = {context}\n'
        (tmp_path / "c.toml").write_text(top + f'system = "{system}"\n'.join(entries) + "temperature = 0\n")
        (tmp_path / "keys").write_text(key)

    def prompt(key):
        body = {"model": "terse", "messages": HELLO}
        return server.http.post("/apply-template", json=body, headers={"Authorization": f"Bearer {key}"})

    write(1024, "Be brief.", "old")
    with serve(f"--config={tmp_path / 'c.toml'}", folder=tmp_path) as server:
        command = "reload", f"--port={server.port}", "--admin-key=boss"
        server.client.api_key = "old"
        workers = server.workers()
        asked = {"model": "poet", "messages": HELLO, "max_tokens": 150, "extra_body": {"ignore_eos": True}}
        stream = server.client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})

        write(512, "Be very brief.", "new")
        done = json.loads(fitserve(*command, "--json").stdout)
        assert done["changed"] == ["api_key", "context", "terse: system, context", "poet: context"]
        assert list(stream)[-1].usage.completion_tokens == 150
        assert prompt("old").status_code == 401 and "very brief" in prompt("new").text
        assert (prompt("new").headers["x-fitserve-context"], server.workers()) == ("512", workers)

        write(512, 'Be "broken".', "newer")
        assert "Nothing was changed" in fitserve(*command, status=1).stderr
        assert server.http.post("/reload", headers={"Authorization": "Bearer new"}).status_code == 401
        assert "very brief" in prompt("new").text
