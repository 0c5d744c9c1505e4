import random

import pytest

from fitserve.engine.library import llama
from fitserve.engine.vocabulary import Vocabulary
from fitserve.request_parts import Text
from tests import rig

WORDS = ["Hello", " world", "\n", "  ", "é", "日本", "🙂", "<", "|>", "12345", "'s", " "]


@pytest.fixture(scope="module", params=["llama-bpe", "llama-spm", "phi-3", "gemma-4", "bert-bge"])
def vocabulary(request, devices):
    params = llama.llama_model_default_params()
    params.vocab_only = True
    model = llama.llama_model_load_from_file(
        bytes(rig.engine_source() / f"models/ggml-vocab-{request.param}.gguf"), params
    )
    yield Vocabulary(llama.llama_model_get_vocab(model))
    llama.llama_model_free(model)


def engine_ids(vocabulary, text):
    data, ids = text.encode(), (llama.llama_token * 4096)()
    return ids[: llama.llama_tokenize(vocabulary.handle, data, len(data), ids, len(ids), False, True)]


def test_text_in_parts_tokenizes_as_the_engine_does_the_whole(vocabulary):
    rng, controls = random.Random(1), list(vocabulary.control_tokens)[:40]
    for _ in range(200):
        parts = [
            Text(rng.choice(controls), True) if rng.random() < 0.25 else Text(rng.choice(WORDS), rng.random() < 0.5)
            for _ in range(10)
        ]
        assert vocabulary.tokenize(parts) == engine_ids(vocabulary, "".join(part.text for part in parts))


def test_a_control_token_that_a_user_typed_stays_text(vocabulary):
    for text, token in list(vocabulary.control_tokens.items())[:300]:
        assert token not in vocabulary.tokenize([Text(f"a{text}b", False)])
        assert token not in vocabulary.tokenize([Text(text[:2], True), Text(text[2:], False)])
        assert vocabulary.tokenize([Text(text, True)]) == [token]


def test_bos_is_neither_missing_nor_doubled(vocabulary):
    plain = vocabulary.with_special(vocabulary.tokenize([Text("Hello", True)]))
    written = vocabulary.with_special(vocabulary.tokenize([Text(f"{vocabulary.bos}Hello", True)]))
    bos = vocabulary.control_tokens[vocabulary.bos]
    assert written.count(bos) == 1
    assert plain.count(bos) == llama.llama_vocab_get_add_bos(vocabulary.handle)
