"""What the command line decides about the API."""

from collections.abc import Callable

from msgspec import Struct


class ApiOptions(Struct, frozen=True, kw_only=True):
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()  # further Host names, for loopback and for the pages of a server without a key
    loopback: bool = True
    # To models at once, so that some connections are always left for probes.
    most_requests: Callable[[], int] | None = None

    def __repr__(self) -> str:
        return f"ApiOptions({len(self.api_keys)} keys, loopback={self.loopback})"  # keys stay out of tracebacks
