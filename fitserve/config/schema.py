"""The configuration once it is read and checked."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from fitserve.fit.budget import Limits
from fitserve.fit.settings import RequestedSettings


class ConfigError(ValueError):
    """Names the key, where it was set, and the fix."""


def default_state_dir() -> Path:
    import platformdirs  # slow to import, and `--help` has no need of it

    return platformdirs.user_state_path("fitserve", appauthor=False)


class Lora(Struct, frozen=True):
    path: Path
    scale: float = 1.0


class ModelConfig(Struct, frozen=True, kw_only=True):
    model: str
    id: str | None = None
    aliases: tuple[str, ...] = ()
    revision: str | None = None
    projector: str | None = None
    draft: str | None = None
    load: Literal["auto", "start", "demand"] = "auto"  # auto: at start if it fits beside the others
    idle_unload: float | None = None  # None is 300 s if loaded on demand and otherwise never; 0 is never
    chat_template: str | None = None  # the text
    chat_template_kwargs: dict[str, Any] = {}
    prefill_assistant: bool = False
    pooling: str | None = None
    lora: tuple[Lora, ...] = ()
    sampling: dict[str, float] = {}
    requested: RequestedSettings = RequestedSettings()

    @property
    def wants_head(self) -> bool:
        return self.requested.mtp is not False and self.requested.speculation != 0


class Config(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8080
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    state_dir: Path = field(default_factory=default_state_dir)
    engine: Path | None = None
    log_format: Literal["text", "json"] = "text"
    verbose: bool = False
    termination_log: Path | None = None
    drain_seconds: float = 30.0
    hang_seconds: float = 30.0
    max_queue: int = 256
    comeback: bool = True
    comeback_seconds: float = 30.0
    grow_context: bool = True
    disk_cache: int = 0
    default_model: str | None = None
    models_dir: Path | None = None
    installed_models: bool = False
    rpc: tuple[str, ...] = ()
    limits: Limits = Limits()
    models: tuple[ModelConfig, ...] = ()
    model_defaults: ModelConfig = ModelConfig(model="")
    warnings: tuple[str, ...] = ()

    def model_config(self, name: str) -> ModelConfig:
        """For a model that the configuration does not list."""
        return replace(self.model_defaults, model=name)

    def __repr__(self) -> str:
        shown = asdict(self) | {"api_keys": ("***",) * len(self.api_keys), "admin_key": self.admin_key and "***"}
        return f"Config({', '.join(f'{name}={value!r}' for name, value in shown.items())})"
