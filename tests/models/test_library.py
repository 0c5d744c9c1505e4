"""Which names a library answers to, and which of them share a model. No test here starts a worker."""

import asyncio

import pytest

from fitserve.config.load import load_config
from fitserve.models import gguf
from fitserve.models.resolve import resolve
from fitserve.planning.discovery import Discovery
from fitserve.planning.spec import Policy
from fitserve.protocol.errors import BadInputError, UnknownModelError
from fitserve.protocol.preset import Preset
from fitserve.supervisor.fleet import Fleet
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.reload import Reloader
from tests import rig
from tests.models.files import put_in_ollama, write_gguf


@pytest.fixture
def pull(hub, fetch_in_process):
    def pull(name, *published):
        repository = name.partition(":")[0]
        if published:
            commit = hub.commit(repository)
            for file in published:
                write_gguf(commit / file)
        return resolve(name, hub_use="update").path

    return pull


@pytest.fixture
def ollama(tmp_path, fetch_in_process):
    def create(name, architecture="llama", **modelfile):
        weights = tmp_path / f"{architecture}.gguf"
        put_in_ollama(tmp_path / "ollama", name, weights if weights.exists() else write_gguf(weights, architecture),
                      **modelfile)  # fmt: skip

    return create


class Library:
    def __init__(self, folder, toml=""):
        (folder / "c.toml").write_text(f"library = true\n{toml}")
        config = load_config({"config": str(folder / "c.toml"), "state_dir": str(folder / "state")}, {})
        self.discovery = discovery = Discovery(Policy.of(config))
        self.fleet = Fleet(discovery.initial_models(), discovery.policy, Ledger(config.state_dir), discovery.read)

    def describe(self, name):
        return asyncio.run(self.fleet.describe(name))

    def means(self, name):
        try:
            return self.describe(name).spec.id
        except UnknownModelError as error:
            return str(error)


def test_a_pulled_model_answers_to_the_name_that_was_pulled_and_to_shorter_ones(tmp_path, pull):
    pull("org/Tiny-GGUF:q4_k_xl", "Tiny-UD-Q4_K_XL.gguf", "Tiny-Q8_0.gguf")
    library = Library(tmp_path)
    its_names = ["ORG/tiny-gguf:ud-q4_k_xl", "org/Tiny-GGUF:q4_k_xl", "org/Tiny-GGUF", "org/Tiny-GGUF:latest"]
    its_names += ["hf.co/org/Tiny-GGUF:UD-Q4_K_XL", "https://huggingface.co/org/Tiny-GGUF", "tiny-gguf:latest", "Tiny"]
    its_names += ["org/Tiny-GGUF:Tiny-UD-Q4_K_XL.gguf", "tiny:q4_k_xl"]
    assert {library.means(name) for name in its_names} == {"org/Tiny-GGUF:UD-Q4_K_XL"}
    for other in ("org/Tiny-GGUF:Q8_0", "ann/Tiny-GGUF", "tin", "org", "hf://org/Tiny-GGUF@v2", "x" * 10**5):
        assert "does not exist" in library.means(other)


def test_a_short_name_that_fits_two_is_refused_and_the_bare_name_means_what_pull_takes(tmp_path, pull):
    pull("org/Tiny-GGUF:Q8_0", "Tiny-Q4_K_M.gguf", "Tiny-Q8_0.gguf")
    library = Library(tmp_path)
    assert library.means("tiny") == library.means("org/Tiny-GGUF") == "org/Tiny-GGUF:Q8_0"
    pull("org/Tiny-GGUF")
    assert "any of org/Tiny-GGUF:Q8_0, org/Tiny-GGUF:Q4_K_M" in library.means("tiny")
    assert library.means("org/Tiny-GGUF") == "org/Tiny-GGUF:Q4_K_M"
    assert library.means("tiny:q8_0") == "org/Tiny-GGUF:Q8_0"


def test_ollamas_latest_beats_a_short_name_and_one_that_cannot_be_served_says_why(tmp_path, ollama):
    ollama("llama:3b")
    ollama("own:1b", "phi3")
    ollama("own:latest", "gptoss")
    library = Library(tmp_path)
    assert library.means("llama") == "llama:3b"
    ollama("llama:latest", "qwen3")
    assert library.means("llama") == "llama:latest"
    assert "Ollama's own" in library.means("own") and "own:latest" not in library.fleet.ids


def test_a_modelfile_gives_a_preset_and_the_configuration_beats_it(tmp_path, ollama, caplog):
    caplog.set_level("INFO")
    parameters = {"stop": ["</s>"], "temperature": 0.1, "top_k": 5, "num_predict": 9, "num_gpu": 3, "top_p": 7}
    ollama("pirate:latest", system="Arr.", params=parameters, messages=[{"role": "user", "content": "Ahoy"}])
    library = Library(tmp_path, '[[models]]\nmodel = "pirate"\nid = "quiet"\nsystem = ""\nstop = []\ntop_k = 1')
    sampling, messages = {"temperature": 0.1, "top_k": 5, "max_tokens": 9}, (("user", "Ahoy"),)
    assert library.describe("pirate").spec.preset == Preset(
        system="Arr.", stop=("</s>",), sampling=sampling, messages=messages
    )
    assert library.describe("quiet").spec.preset == Preset(
        system="", stop=(), sampling=sampling | {"top_k": 1}, messages=messages
    )
    assert (library.fleet.ids, library.fleet.aliases()) == (["quiet"], {"pirate:latest": "quiet"})
    assert caplog.text.count("not applying num_gpu, top_p") == 1


def test_a_damaged_modelfile_is_a_reason_and_no_silent_loss(tmp_path, ollama):
    ollama("odd:latest", params={"stop": 5})
    assert "ollama pull odd:latest" in Library(tmp_path).means("odd")


def test_an_entry_without_an_id_configures_the_librarys_model(tmp_path, pull):
    pull("org/Tiny-GGUF", "Tiny-Q4_K_M.gguf")
    library = Library(tmp_path, '[[models]]\nmodel = "org/Tiny-GGUF"\ncontext = 512\nsystem = "Be brief."')
    assert library.fleet.ids == ["Tiny-GGUF"]
    assert {library.describe(name).spec.system for name in ("tiny", "org/Tiny-GGUF:Q4_K_M")} == {"Be brief."}


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        (['system = "A"', 'temperature = 0\nstop = "B"\nload = "start"', ""], ["m0"]),
        (['system = "A"', 'system = "A"\ncontext = 512', "context = 512"], ["m0", "m1"]),
        (["", "", 'system = "A"'], ["m0", "m1"]),
    ],
)
def test_entries_share_a_model_if_they_differ_only_in_their_presets(tmp_path, fetch_in_process, keys, ids):
    write_gguf(tmp_path / "a.gguf")
    toml = "".join(f'[[models]]\nmodel = "a.gguf"\nid = "m{number}"\n{key}\n' for number, key in enumerate(keys))
    assert Library(tmp_path, toml).fleet.ids == ids


def test_a_listing_reads_no_vocabulary(tmp_path, home, fetch_in_process, monkeypatch):
    put_in_ollama(tmp_path / "ollama", "big:8b", rig.model("llama3-8b"))
    (home / ".lmstudio/models/ann/Big").mkdir(parents=True)
    (home / ".lmstudio/models/ann/Big/Big-8B-Q4_K_M.gguf").symlink_to(rig.model("llama3-8b"))
    with monkeypatch.context() as patch:
        patch.setattr(gguf, "_read", None)
        library = Library(tmp_path)
        listed = asyncio.run(library.fleet.files_ids())
    assert listed == dict.fromkeys(["big:8b", "Big-8B-Q4_K_M"], library.describe("big-8b").located.files_id)


def test_a_hub_name_that_cannot_be_had_does_not_replace_one_that_serves(tmp_path, pull):
    pull("org/Tiny-GGUF", "Tiny-Q4_K_M.gguf")
    library = Library(tmp_path, '[[models]]\nmodel = "org/Tiny-GGUF"\nid = "chat"')
    (tmp_path / "c.toml").write_text('[[models]]\nmodel = "org/Tyni-GGUF"\nid = "chat"')
    reloader = Reloader(library.fleet, library.discovery, lambda: load_config({"config": str(tmp_path / "c.toml")}, {}))
    with pytest.raises(BadInputError, match="Nothing was changed: org/Tyni-GGUF"):
        asyncio.run(reloader.reload(lambda _: None))
    assert library.describe("chat").spec.model == "org/Tiny-GGUF"
