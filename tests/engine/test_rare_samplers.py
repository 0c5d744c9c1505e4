import numpy as np
import pytest

from fitserve.engine.decode.sampling import RareSamplers
from fitserve.protocol.sampling import Sampling
from tests.engine.driver import text

ALL = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}
LOGITS = np.log(np.array([0.4, 0.3, 0.2, 0.06, 0.04], np.float32))


@pytest.fixture
def driver(drivers):
    driver = drivers("tiny-sliding")
    driver.load()
    return driver


def odds(driver, history=(), logits=LOGITS, **fields):
    samplers = RareSamplers(Sampling(**ALL | fields), driver.model.file.vocabulary.handle, history, 100, None)
    ids, weights = samplers.distribution(logits.copy(), 0)
    return dict(zip(ids.tolist(), (weights / weights.sum()).tolist(), strict=True))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"typical_p": 0.45}, {1, 2}),
        ({"top_n_sigma": 1.0}, {0, 1, 2}),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.15}, {2, 3, 4}),
        ({"mirostat": 2, "mirostat_tau": 1.0}, {0, 1}),
        ({"mirostat": 1, "mirostat_tau": 0.1}, {0}),
        ({"typical_p": 0.99, "temperature": 0.0}, {0}),
    ],
)
def test_each_keeps_the_tokens_that_its_definition_does(driver, fields, kept):
    assert odds(driver, **fields).keys() == kept


def test_dry_penalizes_the_token_that_would_extend_a_repeat(driver):
    found = odds(driver, [1, 2, 0, 4, 1, 2], dry_multiplier=1.0, dry_sequence_breakers=())
    assert found[0] / found[1] == pytest.approx(0.4 / 0.3 / np.e)


def test_a_dynamic_temperature_follows_the_entropy(driver):
    probabilities = np.exp(LOGITS)
    temperature = 0.5 - probabilities @ LOGITS / np.log(5)
    found = odds(driver, dynatemp_range=0.5)
    assert found[0] / found[1] == pytest.approx((0.4 / 0.3) ** (1 / temperature), rel=1e-4)


@pytest.mark.parametrize(
    "fields", [{"mirostat": 1}, {"mirostat": 2, "mirostat_tau": 3.0}, {"xtc_probability": 0.5, "dry_multiplier": 2.0}]
)
def test_a_replay_writes_what_the_first_worker_would_have(driver, fields):
    prompt, fields = text(1, 20), fields | {"seed": 5, "xtc_threshold": 0.01, "dry_allowed_length": 1}
    whole, begun = driver.ask(prompt, 30, **fields), driver.add(prompt, 12, **fields)
    told = []
    while driver.scheduler.busy:
        told += [token for progress in driver.scheduler.step() for token in progress.tokens]
    replayed = driver.add(prompt, 30, begun.tokens[20:], mu=told[-1].mu, **fields)
    driver.run()
    assert replayed.tokens == whole.tokens != driver.ask(prompt, 30, seed=5).tokens
