"""What only a dry context shows of a model: how its cache grows, and whether it can take guesses back."""

from contextlib import suppress

from msgspec.structs import replace

from fitserve.engine.binding.library import EngineError
from fitserve.engine.context import Context
from fitserve.engine.devices import Devices
from fitserve.engine.guessing.head_file import HeadFile
from fitserve.engine.log import engine_log
from fitserve.engine.model_file import ON_THE_HOST, ModelFile
from fitserve.engine.reads import reads_of
from fitserve.fit.memory import ModelShape
from fitserve.fit.settings import CONTEXT_STEP

SMALLEST = replace(ON_THE_HOST, context=CONTEXT_STEP, ubatch=8, batch=8, parallel=1, flash_attn="on")


def full_shape(file: ModelFile, head: HeadFile, devices: Devices) -> ModelShape:
    shape = file.shape
    if shape.embedding:
        return shape

    def look(context: int, rollback: int = 0) -> tuple[int, int]:
        dry = Context(file, file.header, replace(SMALLEST, context=context, rollback=rollback), threads=1)
        found = sum(each.cache for each in dry.buffers(devices)), dry.rollback
        dry.free()
        return found

    shape = replace(shape, has_head=head.exists, head_problem=head.problem)
    with engine_log.quiet(), suppress(EngineError):
        short = (file.window // CONTEXT_STEP + 2) * CONTEXT_STEP  # a sliding window has stopped growing by then
        cache = look(short)[0]
        a_token = (look(2 * short)[0] - cache) // short if shape.recurrent or shape.sliding else cache // short
        shape = replace(shape, reads=reads_of(file, (a_token, cache - short * a_token), head=head.bytes_read))
        shape = replace(shape, takes_rollback=(shape.recurrent or head.exists) and look(short, rollback=1)[1] > 0)
    return shape
