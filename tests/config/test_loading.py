from pathlib import Path

import pytest

from fitserve.config.load import load_config
from fitserve.config.options import Config, ModelConfig
from fitserve.config.parsers import ConfigError
from fitserve.fit.budget import Limits
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sizes import Amount, GiB
from tests.cli.support import parse

TWO_MODELS = """
context = 1000
temperature = 0.5
[[models]]
model = "org/first:Q4_0"
id = "one"
aliases = ["uno"]
context = 2000
[[models]]
model = "org/second"
load = "demand"
idle_unload = "2m"
sampling = { top-k = 20 }
"""


def test_nothing_said_gives_the_defaults(configure):
    assert configure() == Config()
    assert configure().model_config("m") == ModelConfig(model="m")


@pytest.mark.parametrize(
    ("flags", "requested"),
    [
        (
            "-c 32k -b 2,048 -ub 512 -np 2 -t 3",
            RequestedSettings(context=32768, batch=2048, ubatch=512, parallel=2, threads=3),
        ),
        ("-ngl -1", RequestedSettings(gpu_layers=-1)),
        ("--gpu-layers=ALL", RequestedSettings(gpu_layers=-1)),
        ("--gpu-layers=99999999", RequestedSettings(gpu_layers=99999999)),
        ("-ngl 0 --speculation 0 --prompt-cache 0", RequestedSettings(gpu_layers=0, speculation=0, prompt_cache=0)),
        ("-c 0 -ub auto --flash-attn auto --devices auto --swa-full=auto -t -1", RequestedSettings()),
        ("--kv-type Q8_0/q8_0", RequestedSettings(kv_type="q8_0")),
        ("--kv-type q8_0/f16 -fa 0", RequestedSettings(kv_type="q8_0/f16", flash_attn="off")),
        ("--swa-full --no-host --strict", RequestedSettings(swa_full=True, no_host=True, strict=True)),
        ("--no-swa-full --no-host=false", RequestedSettings(swa_full=False, no_host=False)),
        ("--devices none", RequestedSettings(devices=())),
        ("--devices 'CUDA1, CUDA0' --devices Vulkan0", RequestedSettings(devices=("CUDA1", "CUDA0", "Vulkan0"))),
        ("--pin gpu-layers,kv_type", RequestedSettings(pin=("gpu_layers", "kv_type"))),
        ("--moe-cache 1.5GiB --load-mode direct_io", RequestedSettings(moe_cache=3 * GiB // 2, load_mode="direct-io")),
    ],
)
def test_flags_make_the_requested_settings(configure, flags, requested):
    assert configure(f"{flags} m.gguf").models == (ModelConfig(model="m.gguf", requested=requested),)


def test_server_keys(configure):
    config = configure(
        "--host [::1] --no-comeback --max-vram 80% --rpc a:1,[::1]:2",
        file='port = 0\ncors_origins = ["https://A.example/"]\nmargin = "1GiB"\ndrain-seconds = "1.5m"',
        VERBOSE="Yes",
        LOG_FORMAT="json",
    )
    assert config == Config(
        host="::1",
        port=0,
        comeback=False,
        nodes=("a:1", "[::1]:2"),
        cors_origins=("https://a.example",),
        drain_seconds=90,
        verbose=True,
        log_format="json",
        limits=Limits(max_vram=Amount(share=0.8), margin=Amount(bytes=GiB)),
    )


@pytest.mark.parametrize(
    ("flags", "variable", "contexts"),
    [("", "", [2000, 1000]), ("", "3000", [3000, 3000]), ("-c 4000", "bad", [4000, 4000]), ("", "auto", [None, None])],
)
def test_flags_beat_variables_beat_entries_beat_the_top_level(configure, flags, variable, contexts):
    assert [model.requested.context for model in configure(flags, TWO_MODELS, CONTEXT=variable).models] == contexts


def test_an_entry_adds_to_the_defaults(configure):
    config = configure(file=TWO_MODELS)
    sampling, requested = {"temperature": 0.5}, RequestedSettings(context=1000)
    assert config.models[1] == ModelConfig(
        model="org/second", load="demand", idle_unload=120, sampling=sampling | {"top_k": 20}, requested=requested
    )
    assert config.model_config("x") == ModelConfig(model="x", sampling=sampling, requested=requested)


@pytest.mark.parametrize("name", ["one", "uno", "org/first:Q4_0", "first"])
def test_named_models_replace_the_list_but_keep_their_entry(configure, name):
    first = configure(file=TWO_MODELS).models[0]
    config = configure(f"{name} new.gguf", TWO_MODELS)
    assert config.models == (first, config.model_config("new.gguf"))
    assert configure(file=TWO_MODELS, MODEL=name).models == (first,)


def test_an_id_stays_with_its_own_model(configure):
    file = 'model = "a.gguf"\nid = "mine"'
    assert [model.id for model in configure(file=file).models] == ["mine"]
    assert [model.id for model in configure("b.gguf", file).models] == [None]
    assert [model.id for model in configure("b.gguf", MODEL="a.gguf", ID="mine").models] == [None]
    assert [model.id for model in configure("b.gguf", ID="mine").models] == ["mine"]
    assert configure("b.gguf", ID="mine").model_config("other").id is None
    assert configure(ID="mine").model_config("the default").id == "mine"


def test_paths_in_a_file_are_relative_to_it(configure, tmp_path):
    (tmp_path / "m.gguf").touch()
    (tmp_path / "t.jinja").write_bytes("{{ 'é' }}\r\n".encode("utf-8-sig"))
    file = 'state_dir = "s"\n[[models]]\nmodel = "m.gguf"\ndraft = "org/d"\nprojector = "~/p.gguf"\n'
    file += 'chat_template_file = "t.jinja"'
    config = configure(file=file)
    assert config.state_dir == tmp_path / "s"
    assert config.models[0] == ModelConfig(
        model=str(tmp_path / "m.gguf"),
        draft="org/d",
        projector=str(Path.home() / "p.gguf"),
        chat_template="{{ 'é' }}\n",
    )
    assert configure(str(tmp_path / "m.gguf"), file).models == config.models
    assert configure(file=file, CHAT_TEMPLATE="{{ x }}").models[0].chat_template == "{{ x }}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_from_windows(configure, encoding):
    assert configure(file=TWO_MODELS.replace("\n", "\r\n").encode(encoding)) == configure(file=TWO_MODELS)


def test_api_keys_add_up_and_are_never_shown(configure, tmp_path):
    (tmp_path / "keys").write_text("# the team's\nsecret-3\n\nsecret-1\n")
    config = configure(file='api_key_file = "keys"', API_KEY="secret-1, secret-2")
    assert [key.secret for key in config.api_keys] == ["secret-1", "secret-2", "secret-3"]
    assert "secret" not in f"{config} {config!r}"


@pytest.mark.parametrize("name", ["APIKEY", "API_KEYS", "ADMINKEY"])
def test_a_mistyped_key_does_not_leave_the_server_open(configure, name):
    with pytest.raises(ConfigError, match=rf"FITSERVE_{name} is not a setting; did you mean FITSERVE_A\w+_KEY"):
        configure(**{name: "secret"})


def test_variables_for_tls_are_never_passed_over():
    config = load_config({}, {"LLAMA_ARG_SSL_KEY_FILE": "key.pem", "LLAMA_ARG_SSL_CERT_FILE": "cert.pem"})
    assert (config.ssl_cert_file.name, config.ssl_key_file.name) == ("cert.pem", "key.pem")
    with pytest.raises(ConfigError, match="did you mean FITSERVE_SSL_CERT_FILE"):
        load_config({}, {"FITSERVE_SSL_CERT": "cert.pem"})


def test_an_unknown_variable_is_a_warning(configure):
    config = configure(CONTXT="1", RIG="x", CGROUP_DIR="x", SERVICE_HOST="x", PORT_80_TCP_ADDR="x")
    assert config.warnings == ("FITSERVE_CONTXT is not a setting and is ignored; did you mean FITSERVE_CONTEXT?",)


def test_another_command_may_have_a_port_of_its_own():
    config = load_config(parse("node", "--port", "9", "--verbose")["flags"], {})
    assert (config.port, config.verbose) == (8080, True)
