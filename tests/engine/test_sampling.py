import ctypes

import numpy as np
import pytest

from fitserve.engine.binding.library import llama
from fitserve.engine.decode.sampling import BadLogitsError, Sampler, distribution, top_ids, uniform
from fitserve.protocol.sampling import Sampling

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def engine_distribution(logits, sampling, history=()):
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    penalties = sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty
    for link in (
        llama.llama_sampler_init_penalties(len(logits), sampling.repeat_last_n, *penalties),
        llama.llama_sampler_init_top_k(sampling.top_k),
        llama.llama_sampler_init_top_p(sampling.top_p, 1),
        llama.llama_sampler_init_min_p(sampling.min_p, 1),
        llama.llama_sampler_init_temp(sampling.temperature),
        llama.llama_sampler_init_dist(0),
    ):
        llama.llama_sampler_chain_add(chain, link)
    for token in history:
        llama.llama_sampler_accept(chain, token)
    data = np.zeros(len(logits), CANDIDATE)
    data["id"], data["logit"] = np.arange(len(logits)), logits
    array = llama.llama_token_data_array(data.ctypes.data_as(llama.llama_token_data_p), len(data), -1, False)
    llama.llama_sampler_apply(chain, ctypes.byref(array))
    kept = np.frombuffer(ctypes.string_at(array.data, array.size * CANDIDATE.itemsize), CANDIDATE)
    llama.llama_sampler_free(chain)
    return dict(zip(kept["id"].tolist(), kept["p"].tolist(), strict=True))


@pytest.mark.parametrize("seed", range(60))
def test_the_distribution_is_that_of_the_engines_own_chain(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, rng.choice([1, 4, 8]), rng.choice([256, 5000, 49157])).astype(np.float32)
    history = rng.choice(np.argsort(-logits)[:20], 30).tolist()
    sampling = Sampling(
        temperature=float(rng.choice([0.3, 0.8, 1.5])),
        top_k=int(rng.choice([0, 5, 40, 700])),
        top_p=float(rng.choice([0.5, 0.95, 1])),
        min_p=float(rng.choice([0, 0.05])),
        repeat_penalty=float(rng.choice([1, 1.3])),
        presence_penalty=float(rng.choice([0, 0.7])),
        frequency_penalty=float(rng.choice([0, -0.2])),
    )
    expected = engine_distribution(logits, sampling, history)
    Sampler(sampling, history, ()).pick(logits, history, 0)  # leaves the penalties in the logits
    ids, weights = distribution(logits, sampling)
    ours = dict(zip(ids.tolist(), weights / weights.sum(), strict=True))
    # The engine sums in single precision, which can move the edge of a long, flat tail.
    assert sum(abs(ours.get(token, 0) - expected.get(token, 0)) for token in ours.keys() | expected.keys()) < 5e-4
    if sampling.top_k:
        assert ours.keys() == expected.keys()


def test_the_best_candidates_are_exact_with_ties_and_bans():
    logits = (np.arange(50000) * 2654435761 % 1009).astype(np.float32)
    assert top_ids(logits, 300).tolist() == np.argsort(-logits, kind="stable")[:300].tolist()
    logits[3:] = -np.inf
    assert sorted(top_ids(logits, 40)) == [0, 1, 2]


@pytest.mark.parametrize("size", [200, 1300, 32001, 49152])
@pytest.mark.parametrize("count", [1, 40, 256])
def test_the_best_candidates_are_found_in_every_block_and_after_the_last(size, count):
    logits = np.random.default_rng(size).normal(0, 3, size).astype(np.float32)
    logits[-1] = 20
    logits[100:150] += 10
    assert top_ids(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


def test_draws_follow_the_distribution():
    logits = np.log(np.array([0.5, 0.3, 0.2], np.float32))
    sampler = Sampler(Sampling(seed=-7, temperature=1, top_p=1, min_p=0), (), ())
    picks = [sampler.pick(logits, (), position) for position in range(5000)]
    assert np.bincount(picks) / 5000 == pytest.approx([0.5, 0.3, 0.2], abs=0.02)


def test_neighbouring_seeds_and_positions_share_no_draw():
    assert len({uniform(seed, position) for seed in range(50) for position in range(50)}) == 2500


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0), Sampling(top_k=0, top_p=1, min_p=0)])
@pytest.mark.parametrize("place", [17, 4999])
def test_one_nan_anywhere_is_never_sampled_around(sampling, place):
    logits = np.zeros(5000, np.float32)
    logits[place] = np.nan
    with pytest.raises(BadLogitsError):
        Sampler(sampling, (), ()).pick(logits, (), 0)
