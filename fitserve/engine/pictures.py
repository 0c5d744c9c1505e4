"""Turn pictures into cache cells with the engine's mtmd."""

import ctypes
import hashlib
import io
import os
import threading
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fitserve.engine.binding.library import EngineError, multimodal
from fitserve.engine.context import FLASH_ATTENTION, Context
from fitserve.engine.cpp_maps import LAYOUT, projector_usage
from fitserve.engine.devices import Devices
from fitserve.engine.log import engine_log
from fitserve.engine.model_file import ModelFile
from fitserve.fit.budget import PROJECTOR_PIXELS
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.settings import Settings
from fitserve.protocol.errors import BadInputError
from fitserve.worker.intake.pictures import decoded

mtmd, mtmd_library = multimodal()

TEXT_CHUNK = 0
SAMPLED_TOKENS = (64, 144, 256)  # squares, within the size of every projector's own dry run
MOST_TOKENS = PROJECTOR_PIXELS // 28**2
PROOF_SIDES = (2048, 1024, 512, 224)  # the intake lets no more pixels through than the first has


class Tile(NamedTuple):
    """Part of a picture that the projector encodes in one go. Its pixels are made anew then, being large."""

    picture: bytes  # the file
    chunk: int  # its place among the picture's
    ids: list[int]  # negative, and different for each picture
    positions: int

    @property
    def cells(self) -> int:
        return len(self.ids)


class ProjectorFile:
    def __init__(self, path: str, devices: Devices) -> None:
        self.path, self._devices = os.fsencode(path), devices
        self._usages: dict[tuple[str | None, str], tuple[Memory, int]] = {}
        mtmd.mtmd_helper_log_set(engine_log.callback, None)
        memory, self.min_ubatch = self._usage(Settings(context=0))
        if (LAYOUT and not memory) or not mtmd.mtmd_get_cap_from_file(self.path).inp_vision:
            reason = engine_log.errors() or "it is not a vision projector"
            raise BadInputError(f"cannot use the projector {path}: {reason}; name another, or --projector none")

    def memory(self, settings: Settings) -> Memory:
        return self._usage(settings)[0]

    def forget_sizes(self) -> None:
        self._usages.clear()

    def params(self, settings: Settings, threads: int) -> Any:
        params, device = mtmd.mtmd_context_params_default(), _device_for(settings)
        params.use_gpu, params.device = bool(device), self._devices.handle(device) if device else None
        params.n_threads, params.print_timings = threads, False
        params.flash_attn_type = FLASH_ATTENTION[settings.flash_attn]
        return params

    def _usage(self, settings: Settings) -> tuple[Memory, int]:
        key = _device_for(settings), settings.flash_attn
        if key not in self._usages:
            sizes, min_ubatch, tokens = projector_usage(mtmd_library, self.path, self.params(settings, threads=1))
            usages = [Usage(self._devices.name_of(device), weights=size) for device, size in sizes]
            if tokens > SAMPLED_TOKENS[-1] and not settings.projector_on_gpu:  # on a GPU, the load proves it
                growth = self._bytes_for(min(tokens, MOST_TOKENS), settings) - sum(size for _, size in sizes)
                usages.append(Usage(HOST, compute=max(0, growth)))
            self._usages[key] = combined(usages), min_ubatch
        return self._usages[key]

    def _bytes_for(self, tokens: int, settings: Settings) -> int:
        """The engine's dry run is of a smaller image than the largest, and attention grows with the square."""
        sizes = []
        for sample in SAMPLED_TOKENS:
            params = self.params(settings, threads=1)
            params.image_min_tokens, params.image_max_tokens = 1, sample
            sizes.append(sum(size for _, size in projector_usage(mtmd_library, self.path, params).sizes))
        if not all(sizes):
            return 0
        parabola, line = (np.polyfit(SAMPLED_TOKENS, sizes, degree) for degree in (2, 1))
        return int(max(np.polyval(parabola, tokens), np.polyval(line, tokens)))


class Projector:
    def __init__(self, file: ProjectorFile, model: ModelFile, settings: Settings, threads: int) -> None:
        self._one_picture = threading.Lock()  # pictures are split off the decode thread
        self._held: tuple[bytes, int] | None = None  # a file, and the engine's chunks of it
        engine_log.forget()
        self._handle = mtmd.mtmd_init_from_file(file.path, model.header.handle, file.params(settings, threads))
        failure = engine_log.error("the engine could not load the projector", Cause.NOT_MEMORY).failure
        if failure.out_of_memory:  # with no room for its workspace it still loads, and only the log tells
            self.free()
            raise EngineError(Failure(Cause.PROJECTOR, failure.device, failure.bytes, failure.words))
        if not self._handle:
            raise EngineError(failure)

    def free(self) -> None:
        self._drop_pixels()
        mtmd.mtmd_free(self._handle)

    def split(self, data: bytes) -> tuple[list[int], list[Tile]]:
        """The picture's ids, the model's markers included, and its tiles."""
        digest, ids, tiles = hashlib.sha256(data).digest(), list[int](), []
        with self._one_picture:
            chunks = self._chunks_of(data)
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                chunk = mtmd.mtmd_input_chunks_get(chunks, index)
                if mtmd.mtmd_input_chunk_get_type(chunk) == TEXT_CHUNK:
                    count = ctypes.c_size_t()
                    ids += mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))[: count.value]
                else:
                    tile_ids = _ids_for(digest + b"%d" % index, mtmd.mtmd_input_chunk_get_n_tokens(chunk))
                    tiles.append(Tile(data, index, tile_ids, mtmd.mtmd_input_chunk_get_n_pos(chunk)))
                    ids += tile_ids
        return ids, tiles

    def read(self, tile: Tile, context: Context, slot: int, position: int) -> None:
        after, batch = ctypes.c_int32(), context.largest_batch
        with self._one_picture:
            chunk = mtmd.mtmd_input_chunks_get(self._chunks_of(tile.picture), tile.chunk)
            arguments = self._handle, context.handle, chunk, position, slot, batch, False, ctypes.byref(after)
            if mtmd.mtmd_helper_eval_chunk_single(*arguments):
                raise engine_log.error("the engine failed to read a picture")

    def prove(self, context: Context) -> None:
        """Read the largest tile that the context can hold."""
        if not context.settings.projector_on_gpu:  # on a CPU that takes seconds, and has no pool to grow
            return
        for side in PROOF_SIDES:
            Image.new("RGB", (side, side)).save(file := io.BytesIO(), "JPEG")
            tile = max(self.split(file.getvalue())[1], key=lambda each: each.cells)
            if tile.cells <= context.settings.context:
                self.read(tile, context, slot=0, position=0)
                return

    def _chunks_of(self, data: bytes) -> int:
        """Only one picture's pixels are held at a time, which is what the plan has room for."""
        if self._held and self._held[0] == data:
            return self._held[1]
        self._drop_pixels()
        bitmap, (width, height) = _bitmap_of(data)
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        failed = mtmd.mtmd_tokenize(self._handle, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            mtmd.mtmd_input_chunks_free(chunks)
            raise BadInputError(f"the projector cannot take a picture of {width}x{height} pixels")
        self._held = data, chunks
        return int(chunks)

    def _drop_pixels(self) -> None:
        if self._held:
            mtmd.mtmd_input_chunks_free(self._held[1])
        self._held = None


def _bitmap_of(data: bytes) -> tuple[int, tuple[int, int]]:
    image = decoded(data)
    pixels = ctypes.c_char_p(image.tobytes())
    return mtmd.mtmd_bitmap_init(*image.size, ctypes.cast(pixels, ctypes.POINTER(ctypes.c_uint8))), image.size


def _ids_for(identity: bytes, cells: int) -> list[int]:
    noise = np.frombuffer(hashlib.shake_128(identity).digest(4 * cells), np.int32)
    ids: list[int] = (noise | np.int32(-(2**31))).tolist()
    return ids


def _device_for(settings: Settings) -> str | None:
    return settings.devices[-1] if settings.projector_on_gpu else None
