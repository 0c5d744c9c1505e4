"""Turn pictures into cells of the KV cache, with a vision projector and the engine's mtmd library."""

import ctypes
import hashlib
import io
import os
import threading
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fitserve.engine.binding import cpp_maps
from fitserve.engine.binding.context import FLASH_ATTENTION, Context
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.library import EngineError, multimodal
from fitserve.engine.binding.log import engine_log
from fitserve.engine.binding.weights import ModelFile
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
    """Part of a picture that the projector encodes in one go. Its pixels are large, so they are made anew then."""

    picture: bytes  # the file
    chunk: int  # its index among the picture's chunks
    ids: list[int]  # negative, and different for each picture
    positions: int

    @property
    def cells(self) -> int:
        return len(self.ids)


class ProjectorFile:
    """A projector's file, and the memory that it would take."""

    def __init__(self, path: str, devices: Devices) -> None:
        self.path = os.fsencode(path)
        self._devices = devices
        self._dry_runs: dict[tuple[str | None, str], tuple[Memory, int]] = {}
        mtmd.mtmd_helper_log_set(engine_log.callback, None)
        memory, self.min_ubatch = self._dry_run(Settings(context=0))
        failed_to_load = cpp_maps.LAYOUT and not memory
        if failed_to_load or not mtmd.mtmd_get_cap_from_file(self.path).inp_vision:
            reason = engine_log.errors() or "it is not a vision projector"
            raise BadInputError(f"cannot use the projector {path}: {reason}; name another, or --projector none")

    def memory(self, settings: Settings) -> Memory:
        memory, _ = self._dry_run(settings)
        return memory

    def forget_dry_runs(self) -> None:
        self._dry_runs.clear()

    def params(self, settings: Settings, threads: int) -> Any:
        device = _device_for(settings)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = bool(device)
        params.device = self._devices.handle(device) if device else None
        params.n_threads = threads
        params.print_timings = False
        params.flash_attn_type = FLASH_ATTENTION[settings.flash_attn]
        return params

    def _dry_run(self, settings: Settings) -> tuple[Memory, int]:
        """Its memory, and the smallest ubatch that it works with."""
        key = _device_for(settings), settings.flash_attn
        if key not in self._dry_runs:
            usage = cpp_maps.projector_usage(mtmd_library, self.path, self.params(settings, threads=1))
            parts = [Usage(self._devices.name_of(device), weights=size) for device, size in usage.sizes]
            if usage.image_tokens > SAMPLED_TOKENS[-1] and not settings.projector_on_gpu:  # there, the load proves it
                largest = self._extrapolate(min(usage.image_tokens, MOST_TOKENS), settings)
                parts.append(Usage(HOST, compute=max(0, largest - usage.total)))
            self._dry_runs[key] = combined(parts), usage.min_ubatch
        return self._dry_runs[key]

    def _extrapolate(self, tokens: int, settings: Settings) -> int:
        """Estimate the bytes for a larger image than the engine's dry run has. Attention grows with the square."""
        sizes = []
        for sample in SAMPLED_TOKENS:
            params = self.params(settings, threads=1)
            params.image_min_tokens = 1
            params.image_max_tokens = sample
            sizes.append(cpp_maps.projector_usage(mtmd_library, self.path, params).total)
        if not all(sizes):
            return 0
        parabola = np.polyfit(SAMPLED_TOKENS, sizes, 2)
        line = np.polyfit(SAMPLED_TOKENS, sizes, 1)
        return int(max(np.polyval(parabola, tokens), np.polyval(line, tokens)))


class Projector:
    """A loaded projector."""

    def __init__(self, file: ProjectorFile, model: ModelFile, settings: Settings, threads: int) -> None:
        self._one_picture = threading.Lock()  # pictures are split off the decode thread
        self._picture: bytes | None = None
        self._chunks: int = 0  # the engine's chunks of that picture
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

    def split(self, picture: bytes) -> tuple[list[int], list[Tile]]:
        """Cut a picture into its token ids, the model's markers included, and its tiles."""
        digest = hashlib.sha256(picture).digest()
        ids: list[int] = []
        tiles = []
        with self._one_picture:
            chunks = self._chunks_of(picture)
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                chunk = mtmd.mtmd_input_chunks_get(chunks, index)
                if mtmd.mtmd_input_chunk_get_type(chunk) == TEXT_CHUNK:
                    count = ctypes.c_size_t()
                    text_ids = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                    ids += text_ids[: count.value]
                else:
                    tile_ids = _made_up_ids(digest + b"%d" % index, mtmd.mtmd_input_chunk_get_n_tokens(chunk))
                    tiles.append(Tile(picture, index, tile_ids, mtmd.mtmd_input_chunk_get_n_pos(chunk)))
                    ids += tile_ids
        return ids, tiles

    def prefill(self, tile: Tile, context: Context, slot: int, position: int) -> None:
        """Encode a tile, and decode it into a slot."""
        end = ctypes.c_int32()
        with self._one_picture:
            chunk = mtmd.mtmd_input_chunks_get(self._chunks_of(tile.picture), tile.chunk)
            failed = mtmd.mtmd_helper_eval_chunk_single(
                self._handle, context.handle, chunk, position, slot, context.largest_batch, False, ctypes.byref(end)
            )
            if failed:
                raise engine_log.error("the engine failed to read a picture")

    def prove(self, context: Context) -> None:
        """Prefill the largest tile that the context can hold, so that a lack of memory shows at load."""
        if not context.settings.projector_on_gpu:  # on a CPU that takes seconds, and has no pool to grow
            return
        for side in PROOF_SIDES:
            file = io.BytesIO()
            Image.new("RGB", (side, side)).save(file, "JPEG")
            _, tiles = self.split(file.getvalue())
            largest = max(tiles, key=lambda tile: tile.cells)
            if largest.cells <= context.settings.context:
                self.prefill(largest, context, slot=0, position=0)
                return

    def _chunks_of(self, picture: bytes) -> int:
        """Have the engine cut a picture up. Only one picture's pixels are held, which is what the plan has room for."""
        if picture == self._picture:
            return self._chunks
        self._drop_pixels()
        bitmap, (width, height) = _bitmap_of(picture)
        chunks = mtmd.mtmd_input_chunks_init()
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        failed = mtmd.mtmd_tokenize(self._handle, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            mtmd.mtmd_input_chunks_free(chunks)
            raise BadInputError(f"the projector cannot take a picture of {width}x{height} pixels")
        self._picture = picture
        self._chunks = int(chunks)
        return self._chunks

    def _drop_pixels(self) -> None:
        if self._picture is not None:
            mtmd.mtmd_input_chunks_free(self._chunks)
        self._picture = None


def _bitmap_of(picture: bytes) -> tuple[int, tuple[int, int]]:
    image = decoded(picture)
    pixels = ctypes.c_char_p(image.tobytes())
    return mtmd.mtmd_bitmap_init(*image.size, ctypes.cast(pixels, ctypes.POINTER(ctypes.c_uint8))), image.size


def _made_up_ids(identity: bytes, cells: int) -> list[int]:
    """Derive negative token ids from a tile's identity, so that the prefix cache compares pictures like text."""
    noise = np.frombuffer(hashlib.shake_128(identity).digest(4 * cells), np.int32)
    sign_bit = np.int32(-(2**31))
    ids: list[int] = (noise | sign_bit).tolist()
    return ids


def _device_for(settings: Settings) -> str | None:
    return settings.devices[-1] if settings.projector_on_gpu else None
