"""What the user asked for, what the model is like, and what the engine is given."""

from typing import Any, Literal

from msgspec import Struct

FlashAttention = Literal["auto", "on", "off"]
LoadMode = Literal["mmap", "mlock", "direct-io", "none"]
RopeScaling = Literal["linear", "yarn"]

KV_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
DEFAULT_MIN_CONTEXT = 2048


def kv_types(kv_type: str) -> tuple[str, str]:
    """The K and V types of `q8_0` or `q8_0/q5_1`."""
    key, _, value = kv_type.partition("/")
    return key, value or key


def kv_bits(kv_type: str) -> float:
    return sum(KV_BITS[name] for name in kv_types(kv_type)) / 2


def is_quantized(kv_type: str) -> bool:
    return any(KV_BITS[name] < 16 for name in kv_types(kv_type))


class Wish(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A setting that is None is automatic; any other is named."""

    context: int | None = None
    ubatch: int | None = None
    batch: int | None = None
    gpu_layers: int | None = None
    cpu_moe_layers: int | None = None
    kv_type: str | None = None
    swa_full: bool | None = None
    parallel: int | None = None
    flash_attn: FlashAttention | None = None
    load_mode: LoadMode | None = None
    no_host: bool | None = None
    devices: tuple[str, ...] | None = None
    threads: int | None = None
    rope_scaling: RopeScaling | None = None
    rope_scale: float | None = None
    speculation: int | None = None
    prompt_cache: int | None = None
    moe_cache: int | None = None
    min_context: int | None = None
    pin: tuple[str, ...] = ()
    strict: bool = False

    def names(self, setting: str) -> bool:
        # A draft model has no automatic form: it is there only because the user named one.
        return setting == "draft" or getattr(self, setting, None) is not None

    def pins(self, setting: str) -> bool:
        return setting in self.pin or (self.strict and self.names(setting))


class ModelShape(Struct, frozen=True, kw_only=True):
    """The few facts about a model that the planner needs beyond its dry runs."""

    blocks: int
    trained_context: int
    vocab_size: int = 0
    experts: int = 0
    sliding: bool = False
    recurrent: bool = False
    embedding: bool = False
    has_projector: bool = False
    has_draft: bool = False
    min_ubatch: int = 1  # some projectors need a whole image in one ubatch

    @property
    def layers(self) -> int:
        """As llama.cpp counts them: the output layer is one more."""
        return self.blocks + 1


class Settings(Struct, frozen=True, kw_only=True):
    """Everything that decides how much memory a load takes, and where."""

    context: int
    ubatch: int = 512
    batch: int = 512
    gpu_layers: int = 0
    cpu_moe_layers: int = 0
    kv_type: str = "f16"
    swa_full: bool = False
    parallel: int = 4
    flash_attn: FlashAttention = "auto"
    load_mode: LoadMode = "mmap"
    no_host: bool = False
    devices: tuple[str, ...] = ()
    layer_split: tuple[int, ...] = ()  # how many layers each of `devices` holds
    op_offload: bool = True
    repack: bool = True
    rope_scaling: RopeScaling | None = None
    rope_scale: float | None = None
    speculation: int = 0  # the most tokens guessed ahead in one step
    prompt_cache: int = 0  # bytes of host memory for idle conversations and checkpoints
    moe_cache: int = 0
    draft: bool = False
    projector_on_gpu: bool = False

    def all_on_gpus(self, layers: int) -> bool:
        return self.gpu_layers == layers and not self.cpu_moe_layers

    @property
    def placement(self) -> tuple[Any, ...]:
        """Settings with the same placement can share loaded weights."""
        where = self.devices, self.layer_split, self.gpu_layers, self.cpu_moe_layers
        return *where, self.load_mode, self.no_host, self.repacks

    @property
    def repacks(self) -> bool:
        """The expert cache cannot upload repacked weights."""
        return self.repack and not self.moe_cache

    @property
    def outputs(self) -> int:
        """The most rows of logits that one step asks for. Every slot needs one; guesses share the rest."""
        return min(self.parallel + self.speculation, self.batch)
