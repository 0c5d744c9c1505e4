"""Nothing of one request reaches another: not its cache cells, and not the knowledge that it was made.

`ISOLATION_SEEDS=100` runs more seeds than the usual 3.
"""

import os
import random

import numpy as np
import pytest

from fitserve.engine.batch_cost import BatchCost
from fitserve.engine.binding.context import Span
from fitserve.engine.decode.sampling import log_normalizer
from fitserve.engine.model import Model
from fitserve.fit.sizes import GiB, MiB
from fitserve.protocol.messages import Adapter, DiskCache, ModelFiles
from tests.engine.driver import Driver, chat, text
from tests.engine.models import path_of
from tests.rig.small_models import write_adapter

SEEDS = range(int(os.environ.get("ISOLATION_SEEDS", 3)))
ROUNDING = 0.005  # in logprobs; one missing cell of a window gives 0.05 and more
SCALES = (None, None, None, (0.0, 1.0), (0.5, 0.5))
HEADS = {"tiny-sliding": "mtp-tiny-sliding", "tiny-recurrent": "mtp-tiny-headless", "tiny-dense": "dflash2-tiny-dense"}
SECRET = text(1, 200)


@pytest.fixture(scope="module", params=["tiny-sliding", "tiny-recurrent", "tiny-dense"])
def driver(request, devices, tmp_path_factory):
    """With two adapters, and with a head or a draft where the architecture can have one."""
    name, folder = request.param, tmp_path_factory.mktemp("adapters")
    path = path_of(name)
    adapters = tuple(Adapter(str(write_adapter(folder / f"{n}.gguf", path, n)), 1.0 - n) for n in (0, 1))
    head = str(path_of(HEADS[name])) if name in HEADS else None
    draft = str(path) if name in ("tiny-sliding", "tiny-dense") else None
    driver = Driver(name, devices)
    driver.model = Model(ModelFiles(str(path), draft=draft, head=head, adapters=adapters), devices, threads=1)
    yield driver
    driver.model.unload()


def use_disk(driver, folder, weights=""):
    driver.model.use_disk(DiskCache(str(folder), GiB, "model", weights), pytest.fail, lambda: None)


def write_to_disk(driver):
    while writing := driver.model.archive.catch_up():
        writing.result(30)


def random_settings(rng, shape):
    ubatch = rng.choice([16, 32, 64])
    source = rng.choice(["ngram", "mtp", "draft"])
    return {
        "context": rng.choice([768, 2048, 2048]),  # the first makes requests wait, and sets some aside
        "parallel": rng.choice([2, 4, 4]),
        "ubatch": ubatch,
        "batch": rng.choice([ubatch, 512, 512, 512]),
        "prompt_cache": rng.choice([0, MiB // 4, 256 * MiB]),
        "speculation": 3 if shape.recurrent else 15,
        "mtp": source == "mtp" and shape.has_head,
        "draft": source == "draft" and shape.has_draft,
    }


def random_request(rng, earlier, longest):
    """Two tokens are favoured, so that n-grams offer long drafts which are often wrong."""
    two = rng.sample(range(20, 256), 2)
    start = rng.choice(earlier).tokens.tolist()[: rng.randrange(200)] if earlier and rng.random() < 0.4 else []
    is_long = rng.random() < 0.6
    prompt = start + text(rng.random(), rng.randrange(longest // 2, longest) if is_long else 10)
    prompt += rng.choices(two, weights=[9, 1], k=12 if is_long else 60)
    sampling = {
        "seed": rng.randrange(1000),
        "logit_bias": {two[0]: 51.5, two[1]: 50},
        "lora": rng.choice(SCALES) if rng.random() < 0.2 else None,
        "cache_prompt": rng.random() < 0.8,
        "cache_scope": rng.choice(["", "", "other"]),
    }
    return prompt, rng.randrange(1, 3) if is_long else rng.randrange(30, 90), sampling


def cold_logits(driver, sequence):
    """Of each token that the sequence sampled, alone and from an empty cache."""
    context, tokens = driver.model.context, sequence.tokens.tolist()
    context.clear()
    context.scale_adapters(sequence.sampling.lora)
    first = len(tokens) - len(sequence.rows) - 1
    for start in range(0, first, 64):
        assert context.decode([Span(0, start, tokens[start : min(first, start + 64)], 0)])
    for start in range(first, len(tokens) - 1, context.settings.outputs):
        piece = tokens[:-1][start : start + context.settings.outputs]
        assert context.decode([Span(0, start, piece, len(piece))])
        yield from [context.logits(row).copy() for row in range(len(piece))]


@pytest.mark.parametrize("seed", SEEDS)
def test_logprobs_equal_those_of_a_cold_lone_run_under_any_traffic(driver, seed, tmp_path):
    rng, asked = random.Random(seed), []

    def load():
        driver.load(**random_settings(rng, driver.model.shape))
        driver.scheduler.cache.batch_cost = cost = BatchCost(token_seconds=1e-4)  # as on a GPU
        cost.record = lambda *_: None
        use_disk(driver, tmp_path)

    longest = 520 if driver.model.shape.sliding else 120  # more than the window's whole cache
    load()
    for _ in range(16):
        prompt, count, sampling = random_request(rng, asked, longest)
        asked.append(driver.add(prompt, count, **sampling))
        for _ in range(rng.randrange(6)):
            if driver.scheduler.busy:
                driver.scheduler.step()
        if rng.random() < 0.1:
            driver.scheduler.requests.preempt_newest()
        if rng.random() < 0.08:  # a refit, after which what was running is replayed
            cut_off = [*driver.scheduler.requests.running, *driver.scheduler.requests.waiting]
            write_to_disk(driver)
            load()
            asked += [driver.replay(sequence) for sequence in cut_off]
    driver.run()

    driver.load(prompt_cache=0, parallel=8)
    for sequence in asked:
        for got, cold in zip(sequence.rows, cold_logits(driver, sequence), strict=True):
            gap = (got - log_normalizer(got)) - (cold - log_normalizer(cold))
            assert np.abs(gap).max() < ROUNDING


def test_a_prefix_serves_only_its_own_scope_in_a_slot_on_the_host_and_on_disk(driver, tmp_path):
    def cached(scope):
        return driver.ask(chat(SECRET, text(2, 40)), 2, cache_scope=scope).cached

    driver.load(parallel=1)
    use_disk(driver, tmp_path)
    assert [cached("alice"), cached("bob"), cached("")] == [0, 0, 0]
    assert cached("alice") >= len(SECRET)
    write_to_disk(driver)

    driver.load(parallel=1)
    use_disk(driver, tmp_path)
    assert cached("carol") == 0
    assert min(cached("alice"), cached("bob"), cached("")) >= len(SECRET)


def test_a_request_does_not_wait_for_the_same_prompt_of_another_scope(driver):
    driver.load()
    first, second = (driver.add(SECRET, 2, cache_scope=scope) for scope in ("alice", "bob"))
    driver.scheduler.step()
    assert list(driver.scheduler.requests.running) == [first, second]
    driver.run()
    assert second.cached == 0


def test_without_cache_prompt_nothing_is_reused_or_left_behind(driver, tmp_path):
    driver.load()
    use_disk(driver, tmp_path)
    private = driver.add(chat(SECRET, text(2, 40)), 30, cache_prompt=False)
    while len(private.rows) < 3:
        driver.scheduler.step()
    write_to_disk(driver)
    driver.run()
    write_to_disk(driver)
    cache = driver.scheduler.cache
    assert (cache.cells(), cache.store.used, list(tmp_path.iterdir())) == (0, 0, [])

    assert driver.ask(SECRET, 2).cached == 0
    assert driver.ask([*SECRET, 30, 31], 2, cache_prompt=False).cached == 0


def test_an_entry_on_disk_serves_only_the_weights_that_made_it_or_any_if_it_does_not_say(driver, tmp_path):
    def cached(prompt, weights):
        driver.load()
        use_disk(driver, tmp_path, weights)
        sequence = driver.ask(chat(prompt, text(2, 40)), 2)
        write_to_disk(driver)
        return sequence.cached >= len(prompt)

    assert [cached(SECRET, weights) for weights in ("base", "fine-tune", "base")] == [False, False, True]
    assert [cached(text(3, 200), weights) for weights in ("", "base")] == [False, True]
