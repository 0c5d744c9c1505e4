"""What the supervisor is given: the models to serve, and the policy for all of them."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fitserve.config.options import Config, ModelConfig
from fitserve.fit.cards import AssumedCard
from fitserve.protocol.file_stamps import sampled_digest
from fitserve.protocol.messages import DiskCache, ModelFiles
from fitserve.protocol.tokens import Task
from fitserve.worker.process import ENGINE_COMMAND, Worker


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


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelConfig):
    """A model's options, with its id settled and the way to its files."""

    id: str = field()
    # Downloads only if it is not given the files that it found before. Raises `CannotServeError`.
    locate: Callable[[ModelFiles | None], Awaitable[Located]]
    downloads: bool = False
    discovered: bool = False  # in the folder of models, or in Ollama's or LM Studio's
    found_at: Path | None = None  # if it is offered only while that is in the folder of models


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
    note_files: Callable[[Iterable[str]], None] = lambda _: None  # so that `fitserve rm` leaves them alone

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
