import os
import time

from fitserve.models.local import folder as module
from fitserve.models.local.folder import ModelFolder
from tests import rig


def test_a_file_that_has_its_length_but_is_still_written_to_is_not_offered(tmp_path, monkeypatch):
    (path := tmp_path / "a.gguf").write_bytes(rig.model("tiny-sliding").read_bytes())
    folder = ModelFolder(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(module.time, "sleep", lambda _: os.utime(path, (0, time.time() - 100)))
        assert folder.models() == []
    assert folder.models() == [path]


def test_a_broken_file_and_a_part_without_the_rest_are_passed_over_with_one_warning_each(tmp_path, caplog):
    (tmp_path / "empty.gguf").touch()
    (tmp_path / "b-00001-of-00002.gguf").write_bytes(rig.model("tiny-sliding").read_bytes())
    folder = ModelFolder(tmp_path)
    assert folder.models() == folder.models() == []
    assert ["is missing" in message or "is empty" in message for message in caplog.messages] == [True, True]
