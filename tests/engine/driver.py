"""Steps a real model's scheduler by hand, and checks its logits against a fresh cache."""

import random
from array import array

import numpy as np
from msgspec.structs import replace

from fitserve.engine.model import Model
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import MiB
from fitserve.messages import Generate, ModelFiles
from fitserve.request_parts import Mark, Place, Prompt, Sampling
from tests import rig

# Unquantized caches and plain attention keep rounding far below the effect of one wrong cell.
SETTINGS = Settings(
    context=1024, ubatch=64, batch=64, parallel=4, prompt_cache=256 * MiB, kv_type="f32", flash_attn="off"
)
ROUNDING = {"tiny-sliding": 2e-3, "tiny-recurrent": 2e-3, "smollm2-135m": 0.35}  # the last has 8-bit activations


class Driver:
    def __init__(self, name, devices):
        self.model, self.rounding = Model(ModelFiles(str(rig.model(name))), devices, threads=1), ROUNDING[name]
        self.name, self.numbers = name, iter(range(10**6))

    def load(self, **changes):
        self.model.load(replace(SETTINGS, **changes))
        self.scheduler, self.decoded = self.model.scheduler, []
        decode = self.model.context.decode
        self.model.context.decode = lambda pieces: (
            self.decoded.append(sum(len(p.tokens) for p in pieces)) or decode(pieces)
        )

    def add(self, prompt, count, answer=(), **sampling):
        prompt, answer = prompt if isinstance(prompt, Prompt) else Prompt(array("i", prompt)), array("i", answer)
        order = Generate(next(self.numbers), prompt, answer, Sampling(ignore_eos=True, **sampling), count)
        sequence = self.model.sequence(order, self.model.archive and self.model.archive.better_entry(prompt.ids))
        sequence.rows, extend = [], sequence.extend
        sequence.extend = lambda logits: sequence.rows.append(logits.copy()) or extend(logits)
        self.scheduler.requests.waiting.append(sequence)
        return sequence

    def run(self):
        for _ in range(5000):
            if not self.scheduler.busy:
                return
            self.scheduler.step()
            assert self.scheduler.cache.store.used <= self.model.context.settings.prompt_cache
        raise AssertionError("the requests never finished")

    def ask(self, prompt, count, **sampling):
        sequence = self.add(prompt, count, **sampling)
        self.run()
        return sequence

    def check(self, *sequences):
        """Compare each one's last logits with those of a fresh cache."""
        for sequence in sequences:
            self.load(prompt_cache=0)
            fresh = self.ask(sequence.tokens[:-1].tolist(), 1)
            assert sequence.finish == "length"
            assert np.abs(sequence.rows[-1] - fresh.rows[0]).mean() < self.rounding


def text(seed, length):
    return random.Random(seed).choices(range(20, 256), k=length)


def chat(*messages):
    """A system prompt and then turns, marked as an intake process would, with a generation prompt of 3 tokens."""
    ids, marks = list(messages[0]), []
    for message in messages[1:]:
        marks.append(Mark(len(ids), Place.TURN if marks else Place.OPENING))
        ids += message
    return Prompt(array("i", [*ids, 11, 12, 13]), marks=[*marks, Mark(len(ids), Place.END)], is_chat=True)
