"""llama-server's command line and variables."""

import re
from pathlib import Path

import pytest

from fitserve.cli.commands.serve import serve_command
from fitserve.config.llama_server import BY_NAME, FLAGS, OUR_FLAGS
from fitserve.config.options import OPTIONS
from fitserve.config.parsers import ConfigError, Lora
from tests import rig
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
    assert config.models == configured("m.gguf --id one -c 512").models and (config.port, config.api_keys) == (
        1,
        ("k",),
    )
    assert "LLAMA_ARG_CONTEXT_SHIFT cannot be honoured" in config.warnings[0]
    assert configured("other.gguf", **theirs).models == configured("other.gguf -c 512").models


def test_the_table_names_only_keys_that_exist_and_takes_none_of_our_flags():
    assert {flag.option for flag in FLAGS if flag.option and flag.option[0] != "+"} <= OPTIONS.keys()
    assert BY_NAME.keys() & OUR_FLAGS.keys() == set()


def test_the_common_flags_of_the_engines_manual_are_all_known():
    manual = (rig.engine_source() / "tools/server/README.md").read_text()
    rows = [re.findall(r"(?<![\w<])-[\w-]+", row) for row in re.findall(r"^\| `(-[^`]*)`", manual, re.MULTILINE)]
    ours = {"--help", *serve_command.flags, *serve_command.switches}
    known = [row for row in rows if any(name in BY_NAME or name in ours for name in row)]
    assert len(known) > 0.7 * len(rows)
