"""Projectors and heads are found in the layouts that publishers and downloaders make, and are never models."""

import pytest

from fitserve.models.errors import ModelError
from fitserve.models.local import stores
from fitserve.models.local.folder import ModelFolder
from fitserve.models.resolve import resolve, resolve_draft
from tests.models.files import write_gguf, write_projector

BLOCKS = ("blk.0.attn_q.weight", "blk.1.attn_q.weight", "blk.2.nextn.enorm.weight", *"abcdefgh")


def write(folder, names):
    """`+` before a name makes a projector, `^` a head, and `~` a block draft. The first is returned."""
    paths = []
    for name in names.split(","):
        path = folder / f"{name.lstrip('+^~')}.gguf"
        if name.startswith("+"):
            write_projector(path)
        elif name.startswith("^"):
            write_gguf(path, tensors=["blk.2.nextn.enorm.weight"])
        else:
            write_gguf(path, "dflash" if name.startswith("~") else "llama", tensors=BLOCKS)
        paths.append(path)
    return paths[0]


def relative(path, folder):
    return path and str(path.relative_to(folder)).removesuffix(".gguf")


PROJECTORS = [
    ("Q4_K_M/eye-Q4_K_M,Q8_0/eye-Q8_0,+mmproj-F16", "mmproj-F16"),
    ("eye-Q4_K_M/eye-Q4_K_M,+mmproj-eye-f16", "mmproj-eye-f16"),
    ("eye-Q4_K_M,+mmproj/mmproj-F32,+mmproj/mmproj-F16", "mmproj/mmproj-F16"),
    ("eye-Q4_K_M,+mmproj/eye-f16", "mmproj/eye-f16"),
    ("eye-4b-it-q4_0,+mmproj-model-f16-4B", "mmproj-model-f16-4B"),
    ("Eye-8B.i1-Q4_K_M,other,+Eye-8B.mmproj-f16", "Eye-8B.mmproj-f16"),
    ("org_eye-8b-Q4_K_M,+mmproj-eye-8b-f16", "mmproj-eye-8b-f16"),
    ("eye-8b-Q4_K_M,+mmproj-eye-8b-instruct-f16", "mmproj-eye-8b-instruct-f16"),
    ("eye-Q4_K_M,+mmproj-F16 (1)", "mmproj-F16 (1)"),
    ("eye-Q4_K_M,+eye-projector-f16", "eye-projector-f16"),
    ("small/eye-2b-Q4_0,+small/mmproj-F16,large/eye-8b-Q4_0,+large/mmproj-F16", "small/mmproj-F16"),
    ("small/eye-2b-Q4_0,large/eye-8b-Q4_0,+large/mmproj-F16", None),
    ("Q4_0/eye-Q4_0,Q8_0/other-Q8_0,+mmproj-F16", None),
]
HEADS = [
    ("wren-Q8_0,^mtp-wren-F16,^mtp-wren-Q8_0", "mtp-wren-Q8_0"),
    ("wren-Q8_0,^MTP/mtp-wren-Q8_0", "MTP/mtp-wren-Q8_0"),
    ("wren-Q8_0,^MTP/wren-Q8_0-MTP", "MTP/wren-Q8_0-MTP"),
    ("wren-Q8_0,^wren-Q8_0-MTP", "wren-Q8_0-MTP"),
    ("Q4_0/wren-Q4_0,^MTP/wren-Q8_0", "MTP/wren-Q8_0"),
    ("wren-Q8_0,lark-Q8_0,^MTP/lark-Q8_0-MTP", None),
    ("wren-Q8_0,wren-Q8_0-MTP", None),  # a whole model with its head in it
    ("wren-Q8_0,~eagle3-wren-Q8_0,~dspark-wren-F16,~dflash-wren-Q8_0", "dspark-wren-F16"),
    ("wren-Q8_0,~dflash-wren-Q8_0,^mtp-wren-F16", "mtp-wren-F16"),
    ("Wren-4B-Q4_K_M,lark,~Wren-4B-DFlash", "Wren-4B-DFlash"),
    ("Wren-4B-Q4_K_M,lark,~Wren-4B-DFlash2-BF16,~Wren-4B-DFlash2-Q8_0", "Wren-4B-DFlash2-Q8_0"),
    ("wren-Q8_0,lark,~wren-speculator.eagle3-F16", "wren-speculator.eagle3-F16"),
    ("wren-Q8_0,~DSpark/wren-Q8_0", "DSpark/wren-Q8_0"),
    ("wren-4b-Q8_0,wren-8b-Q8_0,~wren-8b-DFlash-Q8_0", None),
    ("wren-Q8_0,wren-DFlash-Q8_0", None),  # a whole model, whatever its name says
]


@pytest.mark.parametrize(("files", "expected"), PROJECTORS)
def test_a_projector_on_disk(tmp_path, files, expected):
    assert relative(resolve(str(write(tmp_path, files))).projector, tmp_path) == expected


@pytest.mark.parametrize(("files", "expected"), HEADS)
def test_a_head_on_disk(tmp_path, files, expected):
    assert relative(resolve(str(write(tmp_path, files)), with_head=True).head, tmp_path) == expected


def test_on_the_hub_the_same_are_found_and_nothing_else_is_fetched(hub, fetch_in_process):
    files = "Q4_0/wren-Q4_0,wren-Q8_0-MTP,^MTP/wren-F16-MTP,+mmproj/wren-f16,~dspark-wren-Q4_0"
    write(hub.commit("org/m"), files)
    found = resolve("org/m", with_head=True)
    assert (found.projector.name, found.head.name) == ("wren-f16.gguf", "wren-F16-MTP.gguf")
    assert {name for name, _ in hub.downloads} == {
        "Q4_0/wren-Q4_0.gguf",
        "mmproj/wren-f16.gguf",
        "MTP/wren-F16-MTP.gguf",
    }
    assert resolve_draft("org/m:wren-F16-MTP.gguf", stand_ins=None, hub_use="if needed") == found.head


@pytest.mark.parametrize("name", ["wren-DFlash-Q8_0", "dspark-wren-Q8_0", "wren-eagle3"])
def test_a_block_draft_on_the_hub_is_found_or_named_and_is_not_fetched_for_a_model_with_a_head(
    hub, fetch_in_process, name
):
    write(hub.commit("org/headed"), f"wren-Q4_0,~{name}")
    assert resolve("org/headed", with_head=True).head is None and len(set(hub.downloads)) == 1
    write_gguf(
        write(hub.commit("org/m"), f"~{name}").with_name("wren-Q4_0.gguf"), tensors=[*BLOCKS[:2], *map(str, range(50))]
    )
    assert resolve("org/m", with_head=True).head.stem == name
    write(hub.commit("org/only-drafts"), f"~{name}")
    for hub_use in ("if needed", "never"):
        assert resolve_draft("org/only-drafts", stand_ins=None, hub_use=hub_use).stem == name


def test_a_link_finds_what_lies_beside_its_target(tmp_path):
    (tmp_path / "eye.gguf").symlink_to(write(tmp_path / "store", "eye-Q4_0,+mmproj-F16"))
    assert resolve(str(tmp_path / "eye.gguf")).projector == tmp_path / "store" / "mmproj-F16.gguf"


def test_companions_are_no_models_whatever_they_are_called(tmp_path, caplog):
    model = write(tmp_path, "wren,^MTP/wren,^wren-MTP,~dspark-wren,~wren-DFlash,^wren-assistant,+vision,~wren-blocks")
    assert ModelFolder(tmp_path).models() == [model] == [resolve(str(tmp_path)).path]
    assert caplog.messages == []
    for name, words in {"wren-assistant": "is a multi-token prediction head", "wren-blocks": "DFlash"}.items():
        with pytest.raises(ModelError, match=words):
            resolve(str(tmp_path / f"{name}.gguf"))


def test_a_whole_model_may_have_mtp_in_its_name(tmp_path):
    write(tmp_path, "lark-Q4_0,wren-Q4_0-MTP,finch-MTP-Q4_0")
    assert [path.stem for path in stores.in_folder(tmp_path)] == ["finch-MTP-Q4_0", "lark-Q4_0", "wren-Q4_0-MTP"]


def test_a_draft_is_a_head_or_a_model_by_its_header_and_must_be_there(tmp_path):
    def draft(name):
        return resolve_draft(str(tmp_path / f"{name}.gguf"), stand_ins=None, hub_use="never")

    write(tmp_path, "^anything,mtp-small,~blocks")
    assert draft("blocks") == tmp_path / "blocks.gguf"
    assert (draft("anything"), draft("mtp-small").path) == (tmp_path / "anything.gguf", tmp_path / "mtp-small.gguf")
    with pytest.raises(ModelError, match="does not exist"):
        draft("mtp-absent")


def test_a_companion_that_cannot_be_had_does_not_stop_its_model(hub, fetch_in_process, capfd):
    folder = hub.commit("org/m")
    write(folder, "wren-Q4_0")
    for name in ("mmproj-F16", "mtp-wren-Q8_0"):
        (folder / f"{name}.gguf").write_bytes(b"GGUF")
    found = resolve("org/m", with_head=True)
    assert (found.path.name, found.projector, found.head) == ("wren-Q4_0.gguf", None, None)
    assert capfd.readouterr().err.count("going without") == 2
