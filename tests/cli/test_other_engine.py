"""`--engine DIR`."""

import json
import shutil
from pathlib import Path

import pytest

from fitserve.engine.binding.library import FOLDER
from fitserve.engine.binding.loader import PINNED
from tests import rig
from tests.cli.support import fitserve
from tests.rig.files import run
from tests.rig.server import serve
from tests.serving.support import complete


@pytest.fixture
def build(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "build" / "bin", ignore=shutil.ignore_patterns("*common*")).parent


def test_workers_run_on_it_and_the_ledger_keeps_it_apart(build, tmp_path):
    for flags in ([], [f"--engine={build}"]):
        with serve(rig.model("tiny-sliding"), *flags, folder=tmp_path) as server:
            assert complete(server, [1, 2, 3]).usage.completion_tokens == 4
            libraries = {Path(each.path) for each in server.workers()[0].memory_maps() if "libggml" in each.path}
    assert {path.parent for path in libraries} == {build / "bin"}
    history = json.loads(fitserve("history", "--json", f"--state-dir={tmp_path / 'state'}").stdout)
    compared = json.loads(fitserve("compare", rig.model("tiny-sliding"), "--engine", build, "--json").stdout)
    assert [each["engine"] for each in history] == [compared["engine_before"], compared["engine"]]
    assert compared["engine_before"] != compared["engine"] and compared["grew"] == []


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            'char *llama_version() { return "0.9.0"; } char *ggml_commit() { return "1234567"; }',
            f"is llama.cpp 0.9.0 (commit 1234567), and fitserve needs {PINNED}",
        ),
        (f'char *llama_version() {{ return "{PINNED.release}"; }}', "undefined symbol"),
        ("int absent(); int start = (int) sizeof(&absent), (*needed)() = absent;", "cannot be loaded"),
        (None, "holds no libllama"),
    ],
)
def test_another_version_is_refused_in_one_line(tmp_path, source, words):
    if source:
        (tmp_path / "other.c").write_text(source)
        run("cc", "-shared", "-fPIC", "other.c", "-o", "libllama.so", cwd=tmp_path)
    flags = rig.model("tiny-sliding"), f"--engine={tmp_path}", f"--state-dir={tmp_path}", "--port=0"
    (line,) = fitserve("serve", *flags, status=1).stderr.splitlines()
    assert words in line
