"""Turn pictures and audio into cells of the KV cache, with a projector and the engine's mtmd library."""

import ctypes
import hashlib
import io
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from PIL import Image

from fitserve.engine.binding import cpp_maps
from fitserve.engine.binding.context import FLASH_ATTENTION, Context
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.library import EngineError, multimodal
from fitserve.engine.binding.log import engine_log
from fitserve.engine.binding.weights import ModelFile
from fitserve.fit.budget import PROJECTOR_PIXELS
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import HOST, Memory, ModelShape, Usage, combined
from fitserve.fit.settings import Settings
from fitserve.models.audio_encoders import sample_rate_of
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.tokens import SAMPLE_BYTES, WINDOW_SECONDS, Clip, Media, Picture
from fitserve.worker.intake.pictures import decoded

mtmd, mtmd_library = multimodal()

TEXT_CHUNK = 0
SAMPLED_TOKENS = (64, 144, 256)  # squares, within the size of every projector's own dry run
MOST_TOKENS = PROJECTOR_PIXELS // 28**2
PROOF_SIDES = (2048, 1024, 512, 224)  # the intake lets no more pixels through than the first has
HEADER_BYTES = 2**22  # far more than any projector's
HAS_AUDIO = b"clip.has_audio_encoder\7\0\0\0"  # the key, and the type of a boolean
PROOF_SECONDS = (WINDOW_SECONDS, 8, 1)
SHORTEST_SECONDS = 0.1  # less is filled up with silence, since some encoders abort on it


class Tile(NamedTuple):
    """What the projector encodes in one go. Its pixels or its spectrum are large, so they are made anew then."""

    source: Media  # a picture, or one window of a clip
    chunk: int  # its index among the source's chunks
    ids: list[int]  # negative, and different for each source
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
        memory, self._min_ubatch = self._dry_run(Settings(context=0))
        self.sees_pictures: bool = mtmd.mtmd_get_cap_from_file(self.path).inp_vision
        self.sample_rate = sample_rate_of(Path(path))
        failed_to_load = cpp_maps.LAYOUT and not memory
        if failed_to_load or not (self.sees_pictures or self.sample_rate):
            reason = engine_log.errors() or "it takes neither pictures nor audio clips"
            raise BadInputError(f"cannot use the projector {path}: {reason}; name another, or --projector none")

    def added_to(self, shape: ModelShape) -> ModelShape:
        shape = replace(shape, has_projector=True, min_ubatch=self._min_ubatch)
        return replace(shape, only_hears=not self.sees_pictures, sample_rate=self.sample_rate)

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
            if usage.image_tokens > SAMPLED_TOKENS[-1]:
                largest = self._extrapolate(min(usage.image_tokens, MOST_TOKENS), settings)
                (dry_run,) = self._workspaces(self.path, settings, [None])
                parts.append(Usage(_device_for(settings) or HOST, compute=max(0, largest - dry_run)))
            self._dry_runs[key] = combined(parts), usage.min_ubatch
        return self._dry_runs[key]

    def _extrapolate(self, tokens: int, settings: Settings) -> int:
        """Estimate the workspace for a larger image than the engine's dry run has."""
        with _without_audio(self.path) as path:
            sizes = self._workspaces(path, settings, SAMPLED_TOKENS)
        if not all(sizes):
            return 0
        line = np.polyval(np.polyfit(SAMPLED_TOKENS[-2:], sizes[-2:], 1), tokens)
        if settings.projector_on_gpu:  # too much would cost context, and the load's proof finds what is missing
            return int(line)
        parabola = np.polyval(np.polyfit(SAMPLED_TOKENS, sizes, 2), tokens)  # attention grows with the square
        return int(max(line, parabola))

    def _workspaces(self, path: bytes, settings: Settings, image_tokens: Iterable[int | None]) -> list[int]:
        """The bytes beside the weights on the projector's device, for each size of image. None is the engine's own."""

        device = _device_for(settings) or HOST

        def size(tokens: int | None, *, with_workspace: bool) -> int:
            params = self.params(settings, threads=1)
            params.warmup = with_workspace
            if tokens:
                params.image_min_tokens, params.image_max_tokens = 1, tokens
            usage = cpp_maps.projector_usage(mtmd_library, path, params)
            return sum(size for handle, size in usage.sizes if self._devices.name_of(handle) == device)

        weights = size(None, with_workspace=False)
        return [max(0, size(tokens, with_workspace=True) - weights) for tokens in image_tokens]


class Projector:
    """A loaded projector."""

    def __init__(self, file: ProjectorFile, model: ModelFile, settings: Settings, threads: int) -> None:
        self._file = file
        self._one_source = threading.Lock()  # media are split off the decode thread
        self._source: Media | None = None
        self._chunks: int = 0  # the engine's chunks of that source
        engine_log.forget()
        self._handle = mtmd.mtmd_init_from_file(file.path, model.header.handle, file.params(settings, threads))
        failure = engine_log.error("the engine could not load the projector", Cause.NOT_MEMORY).failure
        if failure.out_of_memory:  # with no room for its workspace it still loads, and only the log tells
            self.free()
            raise EngineError(Failure(Cause.PROJECTOR, failure.device, failure.bytes, failure.words))
        if not self._handle:
            raise EngineError(failure)
        if file.sample_rate and file.sample_rate != mtmd.mtmd_get_audio_sample_rate(self._handle):
            self.free()
            raise BadInputError("the engine wants audio at another rate than fitserve knows; use --projector none")

    def free(self) -> None:
        self._drop_chunks()
        mtmd.mtmd_free(self._handle)

    def split(self, media: Media) -> tuple[list[int], list[Tile]]:
        """Cut a picture or a clip into its token ids, the model's markers included, and its tiles."""
        if isinstance(media, Picture):
            return self._split_source(media)
        # Some encoders would take a whole clip in one go, in a workspace that no plan has.
        windows = [self._split_source(window) for window in _windows(media, self._file.sample_rate)]
        tiles = [tile for _, its_tiles in windows for tile in its_tiles]
        ids, first_tiles = windows[0]
        start = ids.index(tiles[0].ids[0])
        end = start + sum(tile.cells for tile in first_tiles)
        cells = [cell for tile in tiles for cell in tile.ids]
        return ids[:start] + cells + ids[end:], tiles  # the markers stand around the whole clip

    def prefill(self, tile: Tile, context: Context, slot: int, position: int) -> None:
        """Encode a tile, and decode it into a slot."""
        end = ctypes.c_int32()
        with self._one_source:
            chunk = mtmd.mtmd_input_chunks_get(self._chunks_of(tile.source), tile.chunk)
            failed = mtmd.mtmd_helper_eval_chunk_single(
                self._handle, context.handle, chunk, position, slot, context.largest_batch, False, ctypes.byref(end)
            )
            if failed:
                kind = "a picture" if isinstance(tile.source, Picture) else "audio"
                raise engine_log.error(f"the engine failed to read {kind}")

    def prove(self, context: Context) -> None:
        """Prefill the largest tiles that the context can hold, so that a lack of memory shows at load."""
        if not context.settings.projector_on_gpu:  # on a CPU that takes seconds, and has no pool to grow
            return
        if self._file.sees_pictures:
            self._prove_largest(context, map(_black_picture, PROOF_SIDES))
        if rate := self._file.sample_rate:
            silences = (Clip(bytes(SAMPLE_BYTES * rate * seconds), is_decoded=True) for seconds in PROOF_SECONDS)
            self._prove_largest(context, silences)

    def _prove_largest(self, context: Context, largest_first: Iterable[Media]) -> None:
        for media in largest_first:
            _, tiles = self.split(media)
            largest = max(tiles, key=lambda tile: tile.cells)
            if largest.cells <= context.settings.context:
                self.prefill(largest, context, slot=0, position=0)
                context.clear()
                return

    def _split_source(self, source: Media) -> tuple[list[int], list[Tile]]:
        identity = hashlib.sha256(source.data).digest() + (b"audio" if isinstance(source, Clip) else b"")
        ids: list[int] = []
        tiles = []
        with self._one_source:
            chunks = self._chunks_of(source)
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                chunk = mtmd.mtmd_input_chunks_get(chunks, index)
                if mtmd.mtmd_input_chunk_get_type(chunk) == TEXT_CHUNK:
                    count = ctypes.c_size_t()
                    text_ids = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                    ids += text_ids[: count.value]
                else:
                    tile_ids = _made_up_ids(identity + b"%d" % index, mtmd.mtmd_input_chunk_get_n_tokens(chunk))
                    tiles.append(Tile(source, index, tile_ids, mtmd.mtmd_input_chunk_get_n_pos(chunk)))
                    ids += tile_ids
        return ids, tiles

    def _chunks_of(self, source: Media) -> int:
        """Have the engine cut a source up. Only one source's chunks are held, which is what the plan has room for."""
        if source == self._source:
            return self._chunks
        self._drop_chunks()
        bitmap, description = _bitmap_of(source)
        chunks = mtmd.mtmd_input_chunks_init()
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        failed = mtmd.mtmd_tokenize(self._handle, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            mtmd.mtmd_input_chunks_free(chunks)
            raise BadInputError(f"the projector cannot take {description}")
        self._source = source
        self._chunks = int(chunks)
        return self._chunks

    def _drop_chunks(self) -> None:
        if self._source is not None:
            mtmd.mtmd_input_chunks_free(self._chunks)
        self._source = None


@contextmanager
def _without_audio(path: bytes) -> Iterator[bytes]:
    """A sparse copy of a projector that says it has no audio encoder, whose workspace would hide a picture's."""
    original = Path(os.fsdecode(path))
    with original.open("rb") as file:
        start = file.read(HEADER_BYTES)
    if HAS_AUDIO + b"\1" not in start:
        yield path
        return
    with tempfile.NamedTemporaryFile(suffix=".gguf") as copy:
        copy.write(start.replace(HAS_AUDIO + b"\1", HAS_AUDIO + b"\0", 1))
        copy.truncate(original.stat().st_size)
        yield os.fsencode(copy.name)


def _windows(clip: Clip, rate: int) -> Iterator[Clip]:
    longest, shortest = SAMPLE_BYTES * rate * WINDOW_SECONDS, SAMPLE_BYTES * round(rate * SHORTEST_SECONDS)
    for start in range(0, len(clip.data), longest):
        yield Clip(clip.data[start : start + longest].ljust(shortest, b"\0"), is_decoded=True)


def _black_picture(side: int) -> Picture:
    file = io.BytesIO()
    Image.new("RGB", (side, side)).save(file, "JPEG")
    return Picture(file.getvalue())


def _bitmap_of(source: Media) -> tuple[int, str]:
    """The engine's copy of the pixels or the samples, and what to call it in a refusal."""
    if isinstance(source, Clip):
        samples = np.frombuffer(source.data, np.int16) / np.float32(2**15)
        pointer = samples.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        return mtmd.mtmd_bitmap_init_from_audio(len(samples), pointer), f"a clip of {len(samples):,} samples"
    image = decoded(source.data)
    pixels = ctypes.c_char_p(image.tobytes())
    bitmap = mtmd.mtmd_bitmap_init(*image.size, ctypes.cast(pixels, ctypes.POINTER(ctypes.c_uint8)))
    return bitmap, f"a picture of {image.width}x{image.height} pixels"


def _made_up_ids(identity: bytes, cells: int) -> list[int]:
    """Derive negative token ids from a tile's identity, so that the prefix cache compares media like text."""
    noise = np.frombuffer(hashlib.shake_128(identity).digest(4 * cells), np.int32)
    sign_bit = np.int32(-(2**31))
    ids: list[int] = (noise | sign_bit).tolist()
    return ids


def _device_for(settings: Settings) -> str | None:
    return settings.devices[-1] if settings.projector_on_gpu else None
