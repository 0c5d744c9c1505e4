import random
import re

import numpy as np
import pytest

from fitserve.engine.binding.library import llama
from fitserve.engine.binding.vocabulary import Vocabulary
from fitserve.engine.decode.grammar import Grammars
from fitserve.protocol.tokens import Text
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


@pytest.mark.parametrize("vocabulary", ["bert-bge"], indirect=True)
@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("사과", [1461, 30006, 29991, 30012]),
        ("किताब", [1315, 29877, 29859, 29876, 29865]),
        ("Crème BRÛLÉE", [13675, 21382, 7987, 9307, 2063]),
    ],
)
def test_wordpiece_keeps_every_letter_as_berts_own_tokenizer_does(vocabulary, text, ids):
    assert vocabulary.tokenize([Text(text, False)]) == ids


@pytest.mark.parametrize("vocabulary", ["llama-spm"], indirect=True)
def test_a_grammar_with_more_states_than_its_lexer_may_hold_is_still_enforced(vocabulary):
    pattern, rng = "[a-z]*[a-m][a-z]{18}0", np.random.default_rng(0)
    constraint = Grammars(vocabulary).constraint(f"start: /{pattern}/", [], memory=1)
    first, text = constraint._matcher, ""
    while not constraint.complete:
        logits = rng.random(vocabulary.size, np.float32)
        logits[vocabulary.tokenize([Text("0", False)])[-1]] = 2 if len(text) > 100 else -np.inf
        constraint.mask(logits)
        constraint.accept([token := int(logits.argmax())])
        text += vocabulary.piece(token).decode()
    assert re.fullmatch(pattern, text) and constraint._matcher is not first


def test_loaded_weights_skip_the_vocabulary_that_the_file_already_has(drivers, capfd):
    driver = drivers("smollm2-135m")
    driver.load()
    loaded = Vocabulary(driver.model._weights.vocabulary_handle)
    assert loaded.size == driver.model.file.vocabulary.size and not loaded.control_tokens
    assert "dummy tokens" not in capfd.readouterr().err
