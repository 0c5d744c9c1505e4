import pytest

from fitserve.models.errors import ModelError
from fitserve.models.names import HubName, hub_name, model_id
from fitserve.models.resolve import resolve

PAGE = "https://huggingface.co/org/m-GGUF"


@pytest.mark.parametrize(
    ("name", "wanted", "revision"),
    [
        ("org/m-GGUF", None, None),
        (" org/m-GGUF:ud-q4_k_xl\n", "ud-q4_k_xl", None),
        ("hf.co/org/m-GGUF:Q8_0", "Q8_0", None),
        ("hf.co/org/m-GGUF:latest", None, None),
        ("huggingface.co/org/m-GGUF/", None, None),
        ("HTTPS://www.HuggingFace.co/org/m-GGUF#usage", None, None),
        (f"{PAGE}?local-app=llama.cpp", None, None),
        (f"{PAGE}?show_file_info=Q8_0%2Fm-Q8_0.gguf", "Q8_0/m-Q8_0.gguf", None),
        (f"{PAGE}/tree/main", None, None),
        (f"{PAGE}/tree/main/UD-Q4_K_XL", "UD-Q4_K_XL", None),
        (f"{PAGE}/blob/v2/a%20b.gguf", "a b.gguf", "v2"),
        (f"{PAGE}/resolve/main/Q8_0/m.gguf?download=true", "Q8_0/m.gguf", None),
        (f"{PAGE}/resolve/refs%2Fpr%2F3/m.gguf", "m.gguf", "refs/pr/3"),
        (f"{PAGE}/resolve/refs/pr/3/m.gguf", "m.gguf", "refs/pr/3"),
        ("hf://org/m-GGUF@v2/m.gguf", "m.gguf", "v2"),
        ("http://mirror.test/hub/org/m-GGUF/blob/main/m.gguf", "m.gguf", None),
    ],
)
def test_a_pasted_name_means_what_a_clean_one_does(name, wanted, revision, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://mirror.test/hub/")
    assert hub_name(name) == HubName("org/m-GGUF", wanted, revision)
    assert model_id(name) == "m-GGUF"


@pytest.mark.parametrize(
    "name",
    [
        "https://example.test/org/m/resolve/main/m.gguf",
        "https://huggingface.co.example.test/org/m",
        "https://huggingface.co/datasets/org/m",
        "https://huggingface.co//[",
        "hf.co/org",
    ],
)
def test_any_other_address_is_refused(name):
    with pytest.raises(ModelError, match="is no model on the hub; use org/repo"):
        resolve(name)
