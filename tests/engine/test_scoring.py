"""A prompt's own logprobs are those of a cold, lone run, and take no more rows of logits than were planned."""

from collections import defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from fitserve.engine.binding.context import Span
from fitserve.engine.decode.sampling import log_normalizer
from tests.engine.driver import EACH_KIND_OF_CACHE, Driver, text

ROUNDING = 0.005
PROMPT = text(1, 150)
SCORED = {"scores_prompt": True, "logprobs": 2}


class Scoring(Driver):
    """Keeps what each step reports, as the front does."""

    def _load(self, changes):
        super()._load(changes)
        context, step = self.model.context, self.scheduler.step
        decode = context.decode

        def decode_within_the_plan(spans):
            assert sum(span.outputs for span in spans) <= context.settings.outputs
            return decode(spans)

        def step_and_keep():
            for progress in step():
                self.reported[progress.request] += progress.tokens

        context.decode, self.scheduler.step = decode_within_the_plan, step_and_keep

    def check_scores(self, sequence):
        ids, tokens = sequence.tokens.tolist(), self.reported[sequence.request]
        assert [token.id for token in tokens] == ids and tokens[0].logprob is None
        self.load()
        context = self.model.context
        for position, token in enumerate(tokens[1:]):
            assert context.decode([Span(0, position, [ids[position]], 1)])
            logprobs = context.logits(0) - log_normalizer(context.logits(0))
            found = [token.logprob, *(other.logprob for other in token.alternatives)]
            np.testing.assert_allclose(found, [logprobs[token.id], *np.sort(logprobs)[:-3:-1]], atol=ROUNDING)


@pytest.fixture(scope="module", params=EACH_KIND_OF_CACHE)
def driver(request, devices):
    driver = Scoring(request.param, devices)
    driver.reported = defaultdict(list)
    yield driver
    driver.model.unload()


@pytest.mark.parametrize("length", [1, 2, 40])
@pytest.mark.parametrize("settings", [{"parallel": 1}, {"speculation": 3}], ids=["one row", "drafts"])
def test_any_length_with_any_number_of_rows(driver, length, settings):
    driver.load(**settings)
    driver.check_scores(driver.ask(PROMPT[:length], 3, **SCORED))


def test_a_cached_prompt_is_computed_again_beside_other_requests(driver):
    driver.load(speculation=3, mtp=driver.model.shape.has_head)
    driver.ask(PROMPT, 2)
    plain = driver.add([*PROMPT, 7], 40, logit_bias={30: 50})
    scored = [driver.add(PROMPT, 2, **SCORED), driver.add(PROMPT[:90] + text(2, 20), 2, **SCORED)]
    driver.run()
    assert plain.cached > 100 and [sequence.cached for sequence in scored] == [0, 0]
    for sequence in scored:
        driver.check_scores(sequence)


@pytest.mark.parametrize("keeps_cache", [True, False], ids=["refit", "crash"])
@pytest.mark.parametrize("reported", [60, len(PROMPT) + 1])
def test_a_replay_goes_on_from_what_the_front_has(driver, keeps_cache, reported):
    driver.load()
    first = driver.add(PROMPT, 6, **SCORED)
    driver.step_until(lambda: len(driver.reported[first.request]) >= reported + 3)
    del driver.reported[first.request][reported:]  # the last report was lost
    (driver.refit if keeps_cache else driver.load)(context=2048, parallel=2)

    answer = first.tokens[len(PROMPT) : reported]
    again = driver._submit(replace(first.order, answer=answer, scored=min(reported, len(PROMPT))))
    driver.run()
    driver.check_scores(again)


def test_a_prompt_that_is_preempted_loses_no_score(driver):
    driver.load()
    earlier, scored = driver.add(text(3, 10), 60), driver.add(PROMPT, 1, **SCORED)
    driver.step_until(lambda: scored.next_to_score > 50)
    assert driver.scheduler.requests.preempt_newest() and not earlier.finish
    driver.run()
    driver.check_scores(scored)
