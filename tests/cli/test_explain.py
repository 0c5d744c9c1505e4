import gzip
import json
import lzma

import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.diagnosis.failure_logs import CUDA, NO_CACHE, SERVING, SIZE

LOG = "modèle 模型\n" + CUDA + NO_CACHE
SAVED = {
    **{name: LOG.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "stray bytes": b"\xff\x80\x00" + LOG.encode().replace(b"\n", b"\xc3\n"),
    "UTF-16 cut short": LOG.encode("utf-16")[:-1],
    "UTF-16 after UTF-8": SERVING.encode() * 40 + LOG.encode("utf-16"),
    "copied from a web page": LOG.replace(" ", "\xa0").encode(),
    "rotated by copytruncate": bytes(2**20 + 3) + LOG.encode(),
}


def explained(log):
    return json.loads(fitserve("explain", "--json", typed=log).stdout)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_is_read_however_it_was_saved(form, tmp_path):
    (tmp_path / "log").write_bytes(SAVED[form])
    found = json.loads(fitserve("explain", tmp_path / "log", "--json").stdout)
    assert "--context" in found.pop("advice")
    assert found == {"cause": "kv_cache", "device": "CUDA1", "bytes": SIZE}


@pytest.mark.parametrize("words", [[], ["-"]])
def test_standard_input_gets_a_readable_report(words):
    report = fitserve("explain", *words, typed=LOG).stdout
    assert report.startswith("cause   kv_cache\ndevice  CUDA1\nsize    1,537 MiB\nadvice  ")
    assert report.endswith("> " + NO_CACHE)


def test_what_the_log_does_not_say_is_null():
    found = explained("main: model loaded\n")
    assert (found["cause"], found["device"], found["bytes"]) == ("none", None, None)


def test_an_unknown_error_comes_with_its_line():
    found = explained(SERVING + "error: the moon is wrong\nall slots are idle\n")
    assert (found["cause"], found["lines"]) == ("unknown", ["error: the moon is wrong"])


def test_a_plain_error_is_not_memory_and_comes_with_its_line():
    found = explained("Error: bind: address already in use\n")
    assert (found["cause"], found["lines"]) == ("not_memory", ["Error: bind: address already in use"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "No such file"),
        (".", "cannot read"),
        ("log.gz", "zcat"),
        ("log.xz", "zcat"),
        ("stdout.log", "is empty"),
        ("m.gguf", "a model"),
    ],
)
def test_what_is_no_log_is_refused(name, message, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(LOG.encode()))
    (tmp_path / "log.xz").write_bytes(lzma.compress(LOG.encode()))
    (tmp_path / "stdout.log").touch()
    (tmp_path / "m.gguf").symlink_to(rig.model("tiny-sliding"))
    (line,) = fitserve("explain", tmp_path / name, status=1).stderr.splitlines()
    assert message in line
