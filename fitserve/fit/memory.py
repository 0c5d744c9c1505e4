"""The planner's facts: the shape of a model, the memory of a machine, and what a load takes of it. Sizes are bytes."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from fitserve.fit.sizes import MiB

# The model

HEAD_KINDS = ("mtp", "eagle3", "dflash", "dflash2", "dspark")


class Reads(Struct, frozen=True, kw_only=True):
    """What decoding one token reads and computes, from which its speed is predicted."""

    layers: tuple[int, ...]  # of each layer's weights besides its experts; the output layer last
    experts: tuple[int, ...]  # of each layer's experts that are active
    ffn: tuple[int, ...] = ()  # the part of each of `layers` that is dense feed-forward weights
    head: int = 0  # of the head, in one pass
    head_block: int = 0  # the most tokens that a block draft makes in that pass; other heads make one
    cache_a_token: int = 0  # at 16 bits, of the layers that see the whole context
    window: int = 0  # at 16 bits, of those that see a sliding window, once it is full
    state: int = 0  # of the recurrent layers
    matrix: tuple[int, int, int]  # a typical one: ggml's number for its type, its columns and its rows
    parameters: int = 0  # in the blocks' part of `layers`
    expert_parameters: int = 0  # in `experts`
    active_share: float = 1.0  # of a block's experts
    head_size: int = 128
    queries_a_key: float = 1.0  # how many heads share a cached one, in the layers that see the whole context
    queries_a_window_key: float = 1.0


class ModelShape(Struct, frozen=True, kw_only=True):
    """The few facts about a model that the planner needs beyond its dry runs."""

    blocks: int
    trained_context: int
    vocab_size: int = 0
    experts: int = 0
    shared_table_bytes: int = 0  # of the embedding table, if that is the output matrix too
    sliding: bool = False  # some layers attend to a sliding window
    recurrent: bool = False
    embedding: bool = False
    has_projector: bool = False
    only_hears: bool = False  # its projector takes no pictures
    sample_rate: int = 0  # of the audio that its projector takes, if any
    has_draft: bool = False
    has_head: bool = False  # which drafts from the model's hidden states
    head_kind: str = "mtp"  # one of `HEAD_KINDS`
    head_problem: str = ""  # why that cannot be used
    takes_rollback: bool = False  # the engine can keep copies of its recurrent state, to take draft tokens back
    reads: Reads | None = None
    min_ubatch: int = 1  # some projectors need a whole image in one ubatch

    @property
    def layers(self) -> int:
        """As llama.cpp counts them: the output layer is one more."""
        return self.blocks + 1

    @property
    def sees_pictures(self) -> bool:
        return self.has_projector and not self.only_hears

    @property
    def hears_audio(self) -> bool:
        return self.sample_rate > 0

    @property
    def is_dense(self) -> bool:
        """Whether it is known to have dense feed-forward weights, and no experts."""
        return not self.experts and self.reads is not None and any(self.reads.ffn)


# The machine

HOST = "CPU"  # the engine's name for host memory

# The backends whose driver takes memory on a card for every process that touches it, each with its API's prefix.
CARD_BACKENDS = {"CUDA": "cuda", "ROCm": "hip", "MUSA": "musa"}
USUAL_DRIVER_BYTES = 512 * MiB  # until it has been measured


class Device(Struct, frozen=True, kw_only=True):
    """A GPU of this machine, or a device that a node offers."""

    name: str
    description: str = ""
    total: int
    free: int
    allocatable: int | None = None  # what trial allocations obtained, if any were made
    held: int = 0  # by the model being fitted, which would get it back
    driver: int = 0  # what the driver's context on a card costs each process
    untouched: bool = False  # a card on which that is yet to be paid
    refusal: str = ""  # the driver's words, if it would not make one
    free_is_known: bool = True  # not on a card that nothing may touch and NVML does not see
    unified: bool = False  # shares the host's memory
    reserved: int = 0  # the part of a unified device that firmware keeps apart from the host's
    maps_weights: bool = False  # computes from the file's own pages, and is blind to other processes, as Metal
    avoids_mmap: bool = False  # a mapped file would be a second copy of its weights in the same memory
    bandwidth: float | None = None  # bytes a second, as rated and never as measured
    pci_id: str | None = None
    endpoint: str | None = None  # HOST:PORT of the node that offers it

    @property
    def driver_due(self) -> int:
        """What the driver's context has yet to take of `free`."""
        return self.driver if self.untouched else 0


class Host(Struct, frozen=True, kw_only=True):
    """The machine's RAM."""

    total: int  # the container's limit, where that is lower
    free: int  # reclaimable page cache counts as free
    limited: bool = False  # by a container, so that no other program needs the rest
    own: int = 0  # what fitserve's processes hold besides the model being fitted
    held: int = 0  # by the model being fitted, which would get it back


class Hardware(Struct, frozen=True):
    devices: tuple[Device, ...]
    host: Host

    def device(self, name: str) -> Device | None:
        return next((device for device in self.devices if device.name == name), None)

    def available_on(self, name: str) -> int:
        """What the model being fitted could have on a device, including what it holds now."""
        if name == HOST:
            return self.host.free + self.host.held
        device = self.device(name)
        if device is None:
            return 0
        free = device.free if device.allocatable is None else device.allocatable
        return free + device.held - device.driver_due


# A load


class Usage(Struct, frozen=True):
    """What one load takes of one device, in bytes."""

    device: Annotated[str, Meta(description="The device's name. The host is CPU.")]
    weights: Annotated[int, Meta(description="The model's tensors.")] = 0
    cache: Annotated[int, Meta(description="The KV cache and any recurrent state.")] = 0
    compute: Annotated[int, Meta(description="The workspace.")] = 0
    mapped: Annotated[int, Meta(description="The part of weights that is page cache, which the OS can take back.")] = 0
    scratch: Annotated[int, Meta(description="The backend's own buffers, which the engine does not report.")] = 0
    driver: Annotated[int, Meta(description="The driver's context on a card.")] = 0

    @property
    def total(self) -> int:
        """What the engine reports."""
        return self.weights + self.cache + self.compute

    @property
    def footprint(self) -> int:
        """All that the device loses."""
        return self.total + self.scratch + self.driver

    @property
    def anonymous(self) -> int:
        """The part that the system cannot take back."""
        return self.footprint - self.mapped


Memory = tuple[Usage, ...]  # one for each device


def usage_on(memory: Memory, device: str) -> Usage:
    return next((usage for usage in memory if usage.device == device), Usage(device))


def footprints(memory: Memory) -> dict[str, int]:
    return {usage.device: usage.footprint for usage in memory}


def combined(parts: Iterable[Usage]) -> Memory:
    """Add up the parts of each device. The host comes last."""
    sums: dict[str, Usage] = {}
    for part in parts:
        so_far = sums.get(part.device, Usage(part.device))
        sums[part.device] = Usage(
            part.device,
            so_far.weights + part.weights,
            so_far.cache + part.cache,
            so_far.compute + part.compute,
            so_far.mapped + part.mapped,
            so_far.scratch + part.scratch,
            so_far.driver + part.driver,
        )
    return tuple(sorted(sums.values(), key=lambda usage: (usage.device == HOST, usage.device)))
