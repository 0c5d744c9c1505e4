import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fitserve.config.options import OPTIONS, Config
from fitserve.config.parsers import ConfigError


def complaint(configure, *arguments, **variables):
    with pytest.raises(ConfigError) as caught:
        configure(*arguments, **variables)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("-c lots", ["--context", "'lots'", "4k"]),
        ("-c 8.000", ["--context", "whole number"]),
        ("-ub 0", ["--ubatch", "out of range"]),
        ("-ngl -2", ["--gpu-layers", "out of range"]),
        ("-np 257", ["--parallel", "1 to 256"]),
        ("--speculation 65", ["--speculation", "0 to 64"]),
        ("--kv-type q8", ["--kv-type", "did you mean q8_0?"]),
        ("--kv-type f16/f16/f16", ["--kv-type", "K/V"]),
        ("--load-mode mmapp", ["--load-mode", "did you mean mmap?"]),
        ("--pin contxt", ["--pin", "did you mean context?"]),
        ("--pin threads", ["--pin", "not one of"]),
        ("--devices none,CUDA0", ["--devices", "cannot go with"]),
        ("--max-vram 8", ["--max-vram", "8GiB"]),
        ("--prompt-cache 10%", ["--prompt-cache", "percentage"]),
        ("--temperature nan", ["--temperature", "out of range"]),
        ("--hang-seconds 0", ["--hang-seconds", "more than 0"]),
        ("--port 70000", ["--port", "65535"]),
        ("--host 0.0.0.0:80", ["--host", "set the port with"]),
        ("--rpc node", ["--rpc", "HOST:PORT"]),
        ("--cors-origins example.com", ["--cors-origins", "https://"]),
        ("--chat-template vicuna", ["--chat-template", "Jinja"]),
        ("--models-dir absent", ["--models-dir", "not a folder"]),
        ("--config absent.toml", ["--config", "cannot read absent.toml"]),
        ("-c 4k --min-context 8k", ["--min-context (8192)", "--context (4096)"]),
        ("m -b 256 -ub 512", ["--batch (256)", "--ubatch (512)"]),
        ("--kv-type q8_0 --flash-attn off", ["--kv-type", "--flash-attn", "q8_0/f16"]),
        ("--rope-scale 4", ["--rope-scale", "rope_scaling"]),
        ("a b --id same", ["both be called 'same'"]),
        ("org/m:Q4_0 dir/m.gguf", ["both be called 'm'"]),
        ("''", ["MODEL", "empty"]),
    ],
)
def test_a_bad_flag_is_named_with_its_fix(configure, command, words):
    message = complaint(configure, command)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("contxt = 1", ["'contxt'", "did you mean context?"]),
        ("[[models]]\nmodel = 'a'\nnum_ctx = 1", ["entry 1", "did you mean context?"]),
        ("[[models]]\nmodel = 'a'\nport = 1", ["port", "move it above"]),
        ("[[models]]\nid = 'a'", ["entry 1", "names no model"]),
        ("[models]\nmodel = 'a'", ["[[models]]"]),
        ("[[model]]\nid = 'a'", ["[[models]]"]),
        ("[server]\nport = 1", ["unknown table 'server'"]),
        ("[sampling]\ncontext = 1", ["context", "not a sampling key"]),
        ("context = true", ["context in", "whole number"]),
        ("context = [1]", ["context in", "one value"]),
        ("revision = 1.10", ["revision in", "quotes"]),
        ("max_ram = 8GiB", ["line 1", "quotes"]),
        ('model = "C:\\new\\test.gguf"', ["model in", "single quotes"]),
        ("gpu_layers = 1\ngpu-layers = 2", ["twice"]),
        ("chat_template = '{{ a }}'\nchat_template_file = 'b'", ["both give a template"]),
        ("# café".encode("cp1252"), ["line 1", "save it as UTF-8"]),
    ],
)
def test_a_bad_file_is_named_with_its_fix(configure, file, words):
    message = complaint(configure, file=file)
    assert all(word in message for word in [*words, "c.toml"]), message


def test_an_alias_may_not_be_another_models_id(configure):
    file = "models = [{model = 'a', aliases = ['b']}, {model = 'c', id = 'b'}]"
    assert "a and c would both be called 'b'" in complaint(configure, file=file)


def test_kubernetes_service_links_are_recognised(configure):
    assert "enableServiceLinks" in complaint(configure, PORT="tcp://10.0.0.1:8080")
    assert configure("--port 81", PORT="tcp://10.0.0.1:8080").port == 81


def test_an_empty_key_never_opens_the_server(configure, tmp_path):
    (tmp_path / "keys").write_text("# none yet\n\n")
    assert "FITSERVE_API_KEY: has an empty key" in complaint(configure, API_KEY="")
    assert "empty key" in complaint(configure, "--api-key ' '")
    assert "empty key" in complaint(configure, file="api_key = []")
    assert "is empty" in complaint(configure, API_KEY_FILE="")
    assert "FITSERVE_ADMIN_KEY: is empty" in complaint(configure, ADMIN_KEY="")
    assert "holds no key" in complaint(configure, API_KEY_FILE=str(tmp_path / "keys"))


@pytest.mark.parametrize(
    "file",
    [
        "api_key = secret",
        "api_key = 'secret one'",
        "api_key = ['secret', 1]",
        "api_key = 'secret,'",
        "apikey = 'secret'",
        "admin_key = 'secret one'",
        "admin_key = ['secret']",
        "admin_key = 'secret'\napi_key = ['other', 'secret']",
    ],
)
def test_no_error_shows_a_key(configure, file):
    assert "secret" not in complaint(configure, file=file)


def test_the_admin_key_must_not_be_an_api_key(configure, tmp_path):
    (tmp_path / "keys").write_text("one\ntwo\n")
    said = complaint(configure, "--admin-key two", API_KEY_FILE=str(tmp_path / "keys"))
    assert said.startswith("--admin-key: it is also an API key")
    config = configure("--api-key one", ADMIN_KEY=" secret\n")
    assert config.admin_key == "secret"
    assert "secret" not in repr(config)


SCALARS = st.text(max_size=8) | st.integers() | st.floats(-1e9, 1e9) | st.sampled_from([True, "auto", "none", "²", "/"])


@settings(deadline=None, max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(sorted(OPTIONS)), SCALARS | st.lists(SCALARS, max_size=2))
def test_any_value_is_read_or_refused_in_words(configure, name, value):
    with suppress(ConfigError):
        assert isinstance(configure(file=f"{name} = {json.dumps(value)}"), Config)
