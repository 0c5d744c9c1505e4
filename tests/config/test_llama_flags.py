"""llama-server's command line and variables."""

import re
import shlex
from pathlib import Path

import pytest

from fitserve.cli.commands.serve import serve_command
from fitserve.cli.pasted import unpack_pasted_line
from fitserve.config.llama_presets import read_presets
from fitserve.config.llama_server import BY_NAME, FLAGS, OUR_FLAGS
from fitserve.config.llama_translation import translate_flags
from fitserve.config.options import OPTIONS, Kind
from fitserve.config.parsers import ConfigError, Lora
from tests import rig
from tests.cli.support import parse
from tests.config.conftest import configured


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--ctx-size 8192 --n-gpu-layers=-1 --ubatch_size 256", "-c 8192 -ngl all -ub 256"),
        ("-c4096 -ngl99 -t-1 -n128", "-c 4096 -ngl 99 --max-tokens 128"),
        ("-ctk q8_0 -ctv q8_0 -fa --jinja", "--kv-type q8_0 --flash-attn on"),
        ("-ctk q8_0 -fa off", "--kv-type q8_0/f16 --flash-attn off"),
        ("-ncmoe 12 --no-mmap -ts 3/1", "--cpu-moe-layers 12 --load-mode none --tensor-split 3,1"),
        ("-sm none -mg 1 --fit off", "--tensor-split 0,1"),
        ("-hf org/m:Q4_0 -hff m.gguf -a one,two", "org/m:m.gguf --id one --aliases two"),
        ("-m m.gguf -md d.gguf --no-mmproj --draft-max 8", "m.gguf --draft d.gguf --projector none --speculation 8"),
        (
            "--temp 0.6 --mirostat-lr 0.2 -s 3 --typical .9",
            "--temperature .6 --mirostat-eta .2 --seed 3 --typical-p .9",
        ),
        (
            "-rea off --chat-template-kwargs '{\"a\": 1}'",
            """--chat-template-kwargs '{"enable_thinking":false,"a":1}'""",
        ),
        ("--rpc a:1,b:2 -dev RPC1,CUDA0 -cram 512", "--rpc a:1,b:2 --devices b:2/0,CUDA0 --prompt-cache 512MiB"),
        ("--spec-type ngram-mod,draft-mtp -fitt 256,1024", "--mtp --margin 1GiB"),
        ("-r User: -r a,b", "--stop User: --stop a,b"),
        ("--draft 16 -mmdev none", "--speculation 16 --no-projector-on-gpu"),
        ("llama-server -m m.gguf", "m.gguf"),
        ("--id=-c4096 --api-key=--temp", "--id=-c4096 --api-key=--temp"),
    ],
)
def test_their_flags_mean_ours(theirs, ours):
    assert configured(theirs) == configured(ours) != configured("")


def test_adapters_keep_their_order_and_scales():
    adapters = configured("--lora a.gguf --lora-scaled b.gguf:0.5").model_defaults.lora
    assert adapters == (Lora(Path.cwd() / "a.gguf", 1), Lora(Path.cwd() / "b.gguf", 0.5))


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("-nkvo", "lower -ngl"),
        ("-sm row", "use layer or none"),
        ("-ot attn_q=CPU", "exps=CPU"),
        ("-ot exps=CUDA1", "only on the CPU"),
        ("-ot (=CPU", "not a regex"),
        ("--ctx-size", "needs a value"),
    ],
)
def test_what_cannot_be_honoured_says_what_to_use(command, advice):
    with pytest.raises(ConfigError, match=advice):
        configured(command)


def test_their_variables_rank_last_and_stop_nothing():
    theirs = {"LLAMA_ARG_MODEL": "m.gguf", "LLAMA_ARG_ALIAS": "one", "LLAMA_ARG_CTX_SIZE": "512", "LLAMA_API_KEY": "k"}
    theirs |= {"LLAMA_ARG_CPU_MOE": "0", "LLAMA_ARG_CONTEXT_SHIFT": "1", "LLAMA_ARG_PORT": "9931"}
    config = configured("", **theirs, FITSERVE_PORT="1")
    assert config.models == configured("m.gguf --id one -c 512").models and (config.port, config.client_key) == (1, "k")
    assert "LLAMA_ARG_CONTEXT_SHIFT cannot be honoured" in config.warnings[0]
    assert configured("other.gguf", **theirs).models == configured("other.gguf -c 512").models


def test_the_table_names_only_keys_that_exist_and_takes_none_of_our_flags():
    assert {flag.option for flag in FLAGS if flag.option and flag.option[0] != "+"} <= OPTIONS.keys()
    assert BY_NAME.keys() & OUR_FLAGS.keys() == set()


def engine_flags():
    """Each row of the pinned server's manual: its names, how many values they take, and its variable."""
    manual = (rig.engine_source() / "tools/server/README.md").read_text()
    rows = re.findall(r"^\| `((?:-[\w.-]+,? ?)+)([^`]*)` \|(.*)", manual, re.MULTILINE)
    assert len(rows) > 200
    for names, hint, text in rows:
        values = 2 if hint == "START END" else int(bool(hint))
        yield names.replace(",", " ").split(), values, re.findall(r"env: (LLAMA_\w+)", text)


def test_every_flag_of_the_engine_is_honoured_ignored_or_refused_and_takes_its_values():
    ours = {"-h", "--help", *serve_command.flags, *serve_command.switches}
    for names, values, _ in engine_flags():
        for name in names:
            assert name in BY_NAME or name in ours, name
            if name in BY_NAME and name != "-hff" and name != "--hf-file":
                words, _ = translate_flags([name, *["1"] * values, "model"], ())
                assert [word for word in words if not word.startswith("--")] == ["model"], name
            elif name in OUR_FLAGS:
                assert (OUR_FLAGS[name].kind is not Kind.SWITCH) == bool(values), name


def test_every_flag_and_variable_of_the_engine_is_a_key_of_a_preset():
    keys = [name.lstrip("-") for names, _, variables in engine_flags() for name in (*names, *variables)]
    with pytest.raises(ConfigError) as refusals:
        read_presets("\n".join(["[m]", *(f"{key} = 1" for key in keys)]), "p.ini")
    assert re.findall(r"unknown key '(.*)' in", str(refusals.value)) == ["h", "help"]


def test_all_refusals_come_at_once():
    with pytest.raises(ConfigError) as refusal:
        configured("m.gguf --numa distribute -nkvo --control-vector-layer-range 1 2 -ot attn=CPU --invented -c many")
    count, *lines = str(refusal.value).splitlines()
    named = ["--numa", "-nkvo", "--control-vector-layer-range", "--invented", "--context", "--override-tensor"]
    assert count.startswith("6 ") and all(name in line for name, line in zip(named, lines, strict=True))


def test_values_that_ask_for_nothing_pass():
    idle = "--props --yarn-ext-factor -1.00 --rope-freq-base 0.0 --embd-normalize 2 --sampler-seq edskypmxt"
    assert configured(idle) == configured("")


PASTED = """\
# from a guide
CUDA_VISIBLE_DEVICES=1 ./build/bin/llama-server -m 'my model.gguf' \\
    -c 4096 --port ${PORT} --api-key-file /gone --log-file server.log \\\r
    --chat-template-kwargs '{"a": "-c 1"}' > out.log 2>&1 &
"""


@pytest.mark.parametrize(
    "words", [[PASTED], shlex.split(PASTED.replace("\r", "").replace("\\\n", ""), comments=True)[:-4]]
)
def test_plan_takes_a_whole_pasted_line(words, capsys):
    parameters = parse("plan", "--json", *words)
    assert parameters["flags"] == {"model": "my model.gguf", "context": "4096", "chat_template_kwargs": '{"a": "-c 1"}'}
    assert "--log-file cannot be honoured" in capsys.readouterr().err
    assert unpack_pasted_line(words, ())[1] == {"CUDA_VISIBLE_DEVICES": "1"}
    with pytest.raises(ConfigError, match="-nkvo"):
        parse("plan", "llama-server", "-m", "m.gguf", "-nkvo")


PRESETS = """\
version = 1

; for all
[*]
c = 8192
ctk = q8_0
ts = 1,1
cpu-moe = true
port = 9

[org/Model-GGUF:Q8_0]
    ctx-size = 4096   # less
    cache-type-v = q8_0
    tensor-split = 3,1
    cpu-moe = false
    mmap = false
    LLAMA_ARG_CACHE_RAM = 0

[helper]
model = ./m.gguf
alias = a,b
no-repack = true
load-on-startup = true

[in-folder]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_preset_file_means_its_flags(tmp_path, encoding):
    (tmp_path / "p.ini").write_text(PRESETS, encoding, newline="\r\n")
    (in_folder := tmp_path / "in-folder.gguf").touch()
    config = configured(f"--models-preset {tmp_path}/p.ini --models-dir {tmp_path} --temp 0.5")
    shared = "--temp 0.5 -c 8192 -ctk q8_0 -ts 1,1 -cmoe"
    as_flags = [
        "org/Model-GGUF:Q8_0 --id org/Model-GGUF:Q8_0 --load demand --temp 0.5 "
        "-c 4096 -ctk q8_0 -ctv q8_0 -ts 3,1 --no-mmap -cram 0",
        f"./m.gguf -a helper,a,b --no-repack {shared}",
        f"{in_folder} --id in-folder --load demand {shared}",
    ]
    assert config.models == tuple(configured(flags).models[0] for flags in as_flags)
    assert config.model_defaults == configured(shared).model_defaults
    assert config.port == 8080 and "sets port, which is ignored" in config.warnings[0]


def test_a_preset_files_mistakes_come_at_once_with_their_places():
    with pytest.raises(ConfigError) as refusal:
        read_presets("[*]\nkv-offload = false\n[a]\ninvented = 1\nc = many\n[b]\njinja = maybe", "p.ini")
    _, *lines = str(refusal.value).splitlines()
    places = ["kv-offload in line 2", "'invented' in line 4", "context in [a]", "jinja in line 7"]
    assert all(place in line for place, line in zip(places, lines, strict=True))
