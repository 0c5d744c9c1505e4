"""Load in separate calls, so that even an abort shows which part was at fault."""

from msgspec.structs import replace

from fitserve.fit.causes import Blame, Cause
from fitserve.fit.memory import Memory
from fitserve.protocol import messages as m
from fitserve.worker.process import Worker, WorkerFailedError


async def load_in_steps(worker: Worker, load: m.Load) -> Memory:
    settings, loaded = load.settings, await worker.call(load, m.Measured)
    try:
        loaded = await worker.call(m.StartHead(), m.Measured) if settings.mtp else loaded
    except WorkerFailedError as error:
        if error.outside or error.failure.out_of_memory:
            raise
        raise WorkerFailedError(replace(error.failure, cause=Cause.HEAD)) from error
    try:
        loaded = await worker.call(m.ProveDrafts(), m.Measured) if settings.speculation and settings.devices else loaded
    except WorkerFailedError as error:
        if error.failure.out_of_memory and error.failure.can_blame(Blame.DEVICE):
            raise WorkerFailedError(replace(error.failure, cause=Cause.GUESSES)) from error
        raise
    return loaded.memory
