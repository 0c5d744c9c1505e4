"""What the supervisor is given: the models to serve, and the policy for all of them."""

import hashlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fitserve.config.options import PRESET_FIELDS, Config, ModelConfig
from fitserve.config.parsers import Lora
from fitserve.fit.cards import AssumedCard
from fitserve.models.names import shards
from fitserve.models.spellings import folded, readings
from fitserve.protocol.file_stamps import Stamps, sampled_digest, stamps_of
from fitserve.protocol.messages import DiskCache, ModelFiles
from fitserve.protocol.preset import Preset
from fitserve.protocol.tokens import Task
from fitserve.worker.process import ENGINE_COMMAND, Worker

ENTRY_FIELDS = ("model", "id", "aliases", "load", "idle_unload", *PRESET_FIELDS)
LOAD_FIELDS = tuple(declared.name for declared in fields(ModelConfig) if declared.name not in ENTRY_FIELDS)
FILE_FIELDS = ("revision", "projector", "draft", "lora", "wants_head")
START_SETTINGS = ("threads", "devices", "mtp")  # a worker goes by these from its start

NoteFiles = Callable[[str, Iterable[str]], None]  # takes a model's id, and all the files that it needs now


class Located(NamedTuple):
    files: ModelFiles
    fingerprint: str
    task: Task = "text"
    files_id: str = ""  # the same exactly for the same weights and adapters on this machine
    without_projector: "Located | None" = None  # if nobody named the projector
    unkeyed: str | None = None  # a file that is no part of the keys of the ledger and the disk cache
    hears_audio: bool = False

    def can_do(self, task: Task) -> bool:
        return self.hears_audio if task == "transcription" else self.task == task


def files_id(model: Path, adapters: Iterable[Lora]) -> str:
    """Identify the weights and adapters by what the file system says of them. It blocks."""
    weights = list(stamps_of(map(str, shards(model))).values())
    scaled = [(*stamps_of([str(path)]).values(), scale) for path, scale in adapters]
    return hashlib.sha256(repr((weights, scaled)).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelConfig):
    """A model's options, with its id settled and the way to its files."""

    id: str = field()
    # Downloads only if it is not given the files that it found before. Raises `CannotServeError`.
    locate: Callable[[ModelFiles | None], Awaitable[Located]]
    downloads: bool = False
    modelfile: Preset = field(default_factory=Preset)

    # For a server, from `Discovery`:
    files: tuple[object, ...] = ()  # equal for names that mean the same weights
    stands_alone: bool = False  # it shares no earlier entry's model
    discovered: bool = False  # in the folder of models or the library, and not configured
    found_at: Path | None = None  # its file in the folder of models or the library
    watched: Stamps = field(default_factory=dict)  # once one of these changes, the entry may be out of date
    may_be_removed: bool = False  # by `fitserve rm`, while it is served
    spellings: frozenset[str] = frozenset()  # folded names that mean it, besides its id and aliases
    short_names: frozenset[str] = frozenset()  # folded names that mean it, unless they fit another model too
    problem: str | None = None  # why it is not offered

    @property
    def preset(self) -> Preset:
        return super().preset.over(self.modelfile)

    @property
    def every_spelling(self) -> frozenset[str]:
        return self.spellings | {folded(name) for name in (self.id, *self.aliases)}

    def answers_to(self, name: str) -> bool:
        return not (self.every_spelling | self.short_names).isdisjoint(readings(name))

    def loads_as(self, other: "ModelSpec") -> bool:
        """Whether one loaded model can serve both."""
        return self.files == other.files and all(getattr(self, name) == getattr(other, name) for name in LOAD_FIELDS)

    def opens_as(self, before: "ModelSpec") -> bool:
        """Whether a worker that was started for `before` can take this spec too, if need be by a refit."""
        has_same_options = all(
            getattr(self, name) == getattr(before, name) for name in LOAD_FIELDS if name != "requested"
        )
        has_same_start = all(
            getattr(self.requested, name) == getattr(before.requested, name) for name in START_SETTINGS
        )
        return self.has_files_of(before) and has_same_options and has_same_start

    def has_files_of(self, before: "ModelSpec") -> bool:
        """A configured name keeps its files when it enters the library by its download, or is forced out of it."""
        enters_or_leaves = self.model == before.model and bool(self.found_at) != bool(before.found_at)
        has_same_companions = all(getattr(self, name) == getattr(before, name) for name in FILE_FIELDS)
        return (self.files == before.files or enters_or_leaves) and has_same_companions


class DiskQuota(NamedTuple):
    folder: Path
    capacity: int

    def cache_for(self, engine: str, located: Located) -> DiskCache:
        """It blocks. A fingerprint covers only headers, which a fine-tune may share with its base."""
        stamps = {path: stamp for path, stamp in located.files.stamps.items() if path != located.unkeyed}
        identity = f"{engine} {located.fingerprint} {sorted((s.size, s.modified) for s in stamps.values() if s)}"
        weights = sampled_digest(stamps)  # an image or a package may give all its files one time
        if located.files.adapters:
            identity += f" {weights}"  # which adapter has which scale
        return DiskCache(str(self.folder), self.capacity, identity, weights)


@dataclass(frozen=True, kw_only=True)
class Policy(Config):
    """The server's options, and what the program itself decides about its workers."""

    assumed_gpus: tuple[AssumedCard, ...] = ()
    disk_cache: DiskQuota | None = None
    speeds_folder: Path | None = None
    worker_command: tuple[str, ...] = ENGINE_COMMAND
    note_files: NoteFiles = lambda *_: None  # so that `fitserve rm` leaves them alone

    @classmethod
    def of(cls, config: Config) -> "Policy":
        disk_cache = DiskQuota(config.state_dir / "conversations", config.disk_cache_bytes)
        return cls(
            **vars(config),
            disk_cache=disk_cache if disk_cache.capacity else None,
            speeds_folder=config.state_dir / "speeds",
            worker_command=(*ENGINE_COMMAND, f"--engine={config.engine}") if config.engine else ENGINE_COMMAND,
        )

    @property
    def start_worker(self) -> partial[Coroutine[None, None, Worker]]:
        return partial(Worker.start, verbose=self.verbose, hang_seconds=self.hang_seconds, command=self.worker_command)
