"""The conversations of unloaded models, which wait in host memory for their next load until the memory is needed."""

from fitserve.hardware.host import read_host
from fitserve.worker.host_memory import HostMemory

LEAST_FREE_SHARE = 0.1  # of the host's memory


class ParkedConversations:
    """Together they take no more than the largest prompt cache among their models. The oldest go first."""

    def __init__(self) -> None:
        self._prompt_caches: dict[HostMemory, int] = {}  # in the order in which their models unloaded

    def __contains__(self, memory: HostMemory) -> bool:
        return memory in self._prompt_caches

    @property
    def size(self) -> int:
        return sum(memory.size for memory in self._prompt_caches)

    def add(self, memory: HostMemory, prompt_cache: int) -> None:
        """Its model has no worker now."""
        if not memory.size:
            memory.drop()
            return
        self._prompt_caches[memory] = prompt_cache
        while len(self._prompt_caches) > 1 and self.size > max(self._prompt_caches.values()):
            self._drop_oldest()

    def take_back(self, memory: HostMemory) -> None:
        self._prompt_caches.pop(memory, None)

    def shrink_to(self, size: int) -> None:
        while self._prompt_caches and self.size > size:
            self._drop_oldest()

    def drop_if_ram_is_short(self) -> None:
        host = read_host()
        if self._prompt_caches and host.free < LEAST_FREE_SHARE * host.total:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        oldest = next(iter(self._prompt_caches))
        self.take_back(oldest)
        oldest.drop()
