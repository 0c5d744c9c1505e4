"""Conversations come back from disk exactly, and whatever is wrong with it costs only time."""

import os
import random
import resource
import shutil
import stat
import struct

import msgspec
import pytest

from fitserve.fit.sizes import GiB
from fitserve.protocol.messages import DiskCache
from tests.engine.driver import EACH_KIND_OF_CACHE, chat, text

SYSTEM, TASK, NEXT = text(1, 150), text(2, 60), text(3, 40)


class Session:
    def __init__(self, driver, folder):
        self.driver, self.folder, self.warnings = driver, folder, []

    def start(self, capacity=GiB, identity="model", **settings):
        self.driver.load(**settings)
        self.driver.model.use_disk(DiskCache(str(self.folder), capacity, identity), self.warnings.append, lambda: None)
        return self

    def say(self, *messages):
        sequence = self.driver.ask(chat(*messages), 3)
        while writing := self.driver.model.archive.catch_up():
            writing.result(30)
        return sequence

    @property
    def files(self):
        return sorted(self.folder.iterdir())


@pytest.fixture
def session(request, drivers, tmp_path):
    return Session(drivers(getattr(request, "param", "tiny-recurrent")), tmp_path / "conversations")


@pytest.mark.parametrize("session", EACH_KIND_OF_CACHE, indirect=True)
def test_a_conversation_goes_on_under_other_settings(session):
    session.start().say(SYSTEM, TASK)
    turn = session.start(context=512, parallel=2, ubatch=32).say(SYSTEM, TASK, NEXT)
    assert (turn.cached, len(session.files), session.warnings) == (210, 1, [])
    task = session.start().say(SYSTEM, NEXT)
    assert task.cached == 150
    session.driver.check(turn, task)


def test_only_the_owner_can_read_it(session):
    session.folder.mkdir(0o755)
    session.start().say(SYSTEM, TASK)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (session.folder, *session.files)] == [0o700, 0o600]


def test_it_needs_no_prompt_cache(session):
    first = session.start(prompt_cache=0).say(SYSTEM, TASK)
    turn = session.start(prompt_cache=0).say(first.tokens.tolist(), NEXT)
    assert turn.cached == len(first.tokens) - 1
    session.driver.check(turn)


@pytest.mark.parametrize("other", [{"identity": "another"}, {"kv_type": "f16"}, {"flash_attn": "on"}])
def test_another_model_or_kind_of_cache_does_not_use_it(session, other):
    session.start().say(SYSTEM, TASK)
    assert not session.start(**other).say(SYSTEM, TASK, NEXT).cached
    assert session.start().say(SYSTEM, TASK, NEXT).cached == 210


@pytest.mark.parametrize("harm", ["empty", "cut", "longer", "magic", "format", "header", "state"])
def test_a_damaged_entry_is_dropped(session, harm):
    session.start().say(SYSTEM, TASK)
    (path,) = session.files
    data = bytearray(path.read_bytes())
    offsets = {"magic": 1, "format": 8, "header": 200, "state": random.Random(0).randrange(2000, len(data))}
    if flipped := offsets.get(harm):
        data[flipped] ^= 4
    path.write_bytes({"empty": b"", "cut": data[:-1], "longer": data + b"\0"}.get(harm, data))
    turn = session.start().say(SYSTEM, TASK, NEXT)
    assert not turn.cached and not path.exists()
    assert [warning.partition(":")[0] for warning in session.warnings] == ["dropped an entry of the disk cache"]
    session.driver.check(turn)


def test_a_write_that_runs_out_of_space_leaves_the_older_entry_and_nothing_else(session):
    session.start().say(SYSTEM, TASK)
    before, limits = session.files, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (before[0].stat().st_size // 2, limits[1]))
    try:
        session.say(SYSTEM, TASK, NEXT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert session.files == before and "could not be written" in session.warnings[0]
    assert session.start().say(SYSTEM, TASK, NEXT).cached == 210


def test_a_folder_that_vanishes_or_cannot_be_made_costs_no_answer(session):
    session.start().say(SYSTEM, TASK)
    session.start()
    shutil.rmtree(session.folder)
    session.folder.touch()
    assert session.say(SYSTEM, TASK, NEXT).finish == session.start().say(SYSTEM, TASK).finish == "length"
    assert any("cannot be used" in warning for warning in session.warnings)


def test_it_keeps_its_size_and_drops_what_a_dead_writer_left(session):
    session.start().say(SYSTEM, TASK)
    capacity = session.files[0].stat().st_size * 5 // 2
    (session.folder / "999999999.partial").write_bytes(b"half")
    session.start(capacity)
    for seed in range(10, 14):
        session.say(text(seed, 150), TASK)
        assert sum(map(os.path.getsize, session.files)) <= capacity
    assert [path.suffix for path in session.files] == [".conversation"] * 2
    assert session.start(capacity).say(text(13, 150), TASK, NEXT).cached == 210
    session.start(1000).say(SYSTEM, TASK)
    assert not session.files and "larger than --disk-cache" in session.warnings[0]


def test_a_files_header_has_the_fields_of_format_1(session):
    session.start().say(SYSTEM, TASK)
    data = session.files[0].read_bytes()
    magic, version, length, _ = struct.unpack_from("<8sIII", data)
    header = msgspec.msgpack.decode(data[20 : 20 + length])
    assert (magic, version) == (b"fitserve", 1)
    assert list(header) == ["key", "tokens", "story", "checkpoints", "sizes", "checksum", "weights"]
    assert list(header["story"]) == ["marks", "is_chat", "was_continued", "scope"]
