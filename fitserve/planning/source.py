"""Find a model's files, and find them again when they change."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fitserve.planning.spec import Located, ModelSpec, NoteFiles, files_id
from fitserve.protocol.errors import CannotServeError
from fitserve.protocol.file_stamps import Stamps, changed, stamps_of

SETTLE_SECONDS = 1.0


async def changed_files(stamps: Stamps) -> list[str]:
    return await asyncio.to_thread(changed, stamps)  # a network file system can block


class Source:
    def __init__(self, spec: ModelSpec, note_files: NoteFiles = lambda *_: None) -> None:
        self._spec, self._note_files = spec, note_files
        self._located: Located | None = None
        self._peeked: Located | None = None
        self.projector_problem = ""  # why the model goes without the projector that was found for it

    @property
    def awaits_download(self) -> bool:
        return self._spec.downloads and self._located is None

    def follow(self, spec: ModelSpec, *, has_other_files: bool) -> None:
        """Go by this spec from now on."""
        self._spec = spec
        if has_other_files:
            self._located, self._peeked, self.projector_problem = None, None, ""
        self._note_needed_files()

    def release(self) -> None:
        """Let `fitserve rm` have the files, since the model is no longer offered."""
        self._note_files(self._spec.id, ())

    async def locate(self) -> Located:
        """Raises `CannotServeError`."""
        if self._located is None:
            self._located = await self._spec.locate(None)
        elif await changed_files((files := self._located.files).stamps):
            await _until_settled(files.stamps)
            self._located, self.projector_problem = await self._spec.locate(files), ""
        self._note_needed_files()
        if self.projector_problem and self._located.without_projector:
            return self._located.without_projector
        return self._located

    async def peek(self) -> Located | None:
        """The files that it serves or would serve, if that is known without a download."""
        if self._located or self._spec.downloads:
            return self._located
        if not self._peeked or await changed_files(self._peeked.files.stamps):
            self._peeked = None
            with suppress(CannotServeError):
                self._peeked = await self._spec.locate(None)
        return self._peeked

    async def files_id(self) -> str | None:
        """For a model of the library this reads no header, so that a listing is quick."""
        if self._spec.found_at and not self._located:
            return await asyncio.to_thread(files_id, self._spec.found_at, self._spec.lora)
        located = await self.peek()
        return located.files_id if located else None

    async def also_without_projector(self, work: Callable[[], Awaitable[object]]) -> None:
        """If `work` fails, do it again without a projector that nobody named, which must not stop its model."""
        self.projector_problem = ""
        try:
            await work()
        except CannotServeError as error:
            if not (self._located and self._located.without_projector):
                raise
            self.projector_problem = (
                f"it cannot see images or hear audio: with {self._located.files.projector}, {error}"
            )
            await work()

    def _note_needed_files(self) -> None:
        needed = self._located.files.stamps if self._located and not self._spec.may_be_removed else ()
        self._note_files(self._spec.id, needed)


async def _until_settled(stamps: Stamps) -> None:
    """A file that is still being copied would be taken for a broken one."""
    while await changed_files(stamps):
        stamps = await asyncio.to_thread(stamps_of, stamps)
        await asyncio.sleep(SETTLE_SECONDS)
