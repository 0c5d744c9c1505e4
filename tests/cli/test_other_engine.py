"""`--engine DIR`."""

import pytest

from fitserve.engine.binding.loader import PINNED
from tests import rig
from tests.cli.support import fitserve
from tests.rig.files import run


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
