"""What failures have taught about one model on one machine."""

from msgspec import Struct, field
from msgspec.structs import replace

from fitserve.fit.budget import Corrections


class Ceilings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Left by failures. No plan crosses one."""

    ubatch: int | None = None
    parallel: int | None = None
    speculation: int | None = None
    largest_buffer: dict[str, int] = {}  # "weights", "cache" or "compute", on any one device
    no_partial_offload: bool = False
    no_risky_options: bool = False  # a quantized cache, no_host, remote devices
    projector_on_host: bool = False
    no_head: bool = False
    dropped_devices: tuple[str, ...] = ()


class Backoff(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How often something was tried lately, which decides how long the next try waits."""

    tries: int = 0
    since: float = 0.0  # Unix time of the latest
    kills: int = 0  # of the whole server, which make a try far dearer


class Lessons(Struct, frozen=True, kw_only=True, omit_defaults=True):
    corrections: Corrections = field(default_factory=Corrections)
    ceilings: Ceilings = field(default_factory=Ceilings)
    tried: tuple[str, ...] = ()  # causes whose single extra try is spent
    lost_devices: tuple[str, ...] = ()  # among the dropped ones, those that may well come back
    retrials: Backoff = field(default_factory=Backoff)

    @property
    def restrict(self) -> bool:
        return (self.corrections, self.ceilings) != (Corrections(), Ceilings())

    def forgotten(self) -> "Lessons":
        """Only the back-off stays, or a lasting fault would be tried as often as a new one."""
        return Lessons(retrials=self.retrials)

    def with_withheld(self, withheld: dict[str, int]) -> "Lessons":
        return replace(self, corrections=replace(self.corrections, withheld=withheld))

    def with_lost_devices_back(self) -> "Lessons":
        kept = tuple(name for name in self.ceilings.dropped_devices if name not in self.lost_devices)
        return replace(self, ceilings=replace(self.ceilings, dropped_devices=kept), lost_devices=(), tried=())
