"""Stand-ins, which are made from headers alone."""

import threading

import pytest

from fitserve.fit.sizes import MiB
from fitserve.models.errors import ModelError
from fitserve.models.names import HubName
from fitserve.models.resolve import quantizations_of, resolve
from tests.models.files import write_checkpoint, write_gguf, write_projector, write_split

pytestmark = pytest.mark.usefixtures("fetch_in_process")

LONG_HEADER = {"filler": "x" * MiB}


def test_stand_ins_match_the_real_files_are_cached_and_are_never_served(hub, tmp_path):
    folder = hub.commit("org/m")
    first = write_split(folder / "Q8_0" / "m-Q8_0.gguf")[0]
    write_projector(folder / "mmproj-F16.gguf")
    write_gguf(folder / "mtp-m-Q8_0.gguf", keys=LONG_HEADER)

    found = resolve("org/m", with_head=True, stand_ins=tmp_path / "a")
    assert found.fingerprint == resolve(str(first)).fingerprint
    assert [path.stat().st_size for path in (found.projector, found.head)] == [
        (folder / name).stat().st_size for name in ("mmproj-F16.gguf", "mtp-m-Q8_0.gguf")
    ]
    assert not list((tmp_path / "cache").rglob("*.gguf"))

    requests, damaged = len(hub.downloads), next((tmp_path / "cache").rglob("mmproj*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    resolve("org/m", with_head=True, stand_ins=tmp_path / "b")
    assert hub.downloads[requests:] == [("mmproj-F16.gguf", 0)]

    hub.close()
    assert resolve("org/m", stand_ins=tmp_path / "c").fingerprint == found.fingerprint
    with pytest.raises(ModelError, match="check the network"):
        resolve("org/m")


def test_safetensors_stand_in_for_their_import(hub, tmp_path):
    write_checkpoint(hub.commit("org/m"), shards=2, intermediate_size=8192)
    planned = resolve("org/m", stand_ins=tmp_path / "a")
    assert sum(hub.sent) < MiB and not list((tmp_path / "cache").rglob("*.gguf"))
    assert planned.fingerprint == resolve("org/m").fingerprint


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"serves_ranges": False}, "does not answer range requests.*fitserve pull"),
        ({"gated": True}, "is gated.*HF_TOKEN"),
        ({"stop_at": 1000}, "closed connection.*check the network"),
    ],
)
def test_a_header_that_cannot_be_read_is_one_line_and_is_not_kept(hub, tmp_path, fault, words):
    write_gguf(hub.commit("org/m") / "m.gguf", keys=LONG_HEADER)
    vars(hub).update(fault)
    hub.go_on.set()
    with pytest.raises(ModelError, match=words):
        resolve("org/m", stand_ins=tmp_path / "a")
    assert not list(tmp_path.rglob("*.header"))


def test_headers_are_read_side_by_side_and_a_bad_one_spoils_only_its_row(hub, tmp_path):
    folder = hub.commit("org/m")
    for name in ("m-Q4_K_M", "m-UD-Q4_K_XL", "other-Q2_K"):
        write_gguf(folder / f"{name}.gguf")
    (folder / "m-Q8_0.gguf").write_text("<html>")
    hub.requests_in_step = threading.Barrier(3)
    found = quantizations_of(HubName("org/m"), revision=None, projector=None, with_head=True, stand_ins=tmp_path / "a")
    assert [(row.name, row.usual, "web page" in str(row.model)) for row in found] == [
        ("Q4_K_M", True, False),
        ("Q8_0", False, True),
        ("UD-Q4_K_XL", False, False),
    ]
