"""Steps a real model's scheduler by hand, and checks its logits against a fresh cache."""

import itertools
import random
import time
from array import array

import numpy as np
from msgspec.structs import replace

from fitserve.engine.model import Model
from fitserve.fit.planner.defaults import with_derived
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.fit.sizes import MiB
from fitserve.protocol.messages import Generate, ModelFiles
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Mark, Place, Prompt
from tests.engine.models import path_of

# Unquantized caches and plain attention keep rounding far below the effect of one wrong cell.
SETTINGS = Settings(
    context=1024, ubatch=64, batch=64, parallel=4, prompt_cache=256 * MiB, kv_type="f32", flash_attn="off"
)
ROUNDING = 2e-3
QUANTIZED_ROUNDING = 0.35  # the real model has 8-bit activations
EACH_KIND_OF_CACHE = ("tiny-dense", "tiny-sliding", "tiny-recurrent")


class Clock:
    """Made-up times, so that what is drafted does not depend on this machine. By default a GPU's."""

    now, step, token, head = 0.0, 1.0, 0.0, 0.1

    @classmethod
    def perf_counter(cls):
        return cls.now

    monotonic = staticmethod(time.monotonic)

    @staticmethod
    def watch(context, counts, seconds):
        def decode(pieces, *hidden, real=context.decode, **options):
            counts.append(sum(len(piece.tokens) for piece in pieces))
            Clock.now += seconds(counts[-1])
            return real(pieces, *hidden, **options)

        context.decode = decode


class Driver:
    def __init__(self, name, devices, host_memory=None, *, head=None):
        if name in ("tiny-sliding", "tiny-headless"):
            head = head or path_of(f"mtp-{name}")
        files = ModelFiles(str(path_of(name)), head=head and str(head))
        self.model = Model(files, devices, threads=1, host_memory=host_memory)
        self.numbers = itertools.count()
        self.rounding = ROUNDING if name.startswith("tiny-") else QUANTIZED_ROUNDING

    def load(self, **changes):
        """With nothing cached."""
        self.model.conversations.saved.clear()
        self._load(changes)

    def refit(self, **changes):
        self.model.pause()
        self._load(changes)

    def _load(self, changes):
        settings = with_derived(replace(SETTINGS, **changes), RequestedSettings(), self.model.shape)
        settings = replace(settings, batch=changes.get("batch", settings.batch))
        self.model.load(settings)
        if settings.mtp:
            self.model.start_head()
        self.scheduler, self.decoded, self.head_decoded = self.model.scheduler, [], []
        Clock.watch(self.model.context, self.decoded, lambda count: Clock.step + count * Clock.token)
        if settings.mtp:
            Clock.watch(self.scheduler.speculator.head.context, self.head_decoded, lambda _: Clock.head)

    def add(self, prompt, count, answer=(), mu=None, **sampling):
        prompt, answer = prompt if isinstance(prompt, Prompt) else Prompt(array("i", prompt)), array("i", answer)
        sampling = Sampling(ignore_eos=True, **sampling)
        return self._submit(Generate(next(self.numbers), prompt, answer, sampling, count, mu))

    def replay(self, sequence):
        """Carry on one that a load has cut off."""
        return self._submit(replace(sequence.order, answer=sequence.tokens[sequence.prompt_length :]))

    def _submit(self, order):
        archive = self.model.archive
        sequence = self.model.sequence(order, archive and archive.better_entry(order))
        sequence.order = order
        sequence.rows, extend = [], sequence.extend
        sequence.extend = lambda logits: sequence.rows.append(logits.copy()) or extend(logits)
        self.scheduler.requests.add(sequence)
        return sequence

    def run(self):
        for _ in range(5000):
            if not self.scheduler.busy:
                return
            self.scheduler.step()
            assert self.scheduler.cache.store.used <= self.model.context.settings.prompt_cache
        raise AssertionError("the requests never finished")

    def step_until(self, condition):
        while not condition():
            assert self.scheduler.busy
            self.scheduler.step()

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
