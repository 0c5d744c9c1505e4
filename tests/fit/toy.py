"""A made-up model whose dry run is a formula, so that any machine and any model fit in a test."""

from dataclasses import dataclass

from msgspec.structs import replace

from fitserve.fit.budget import Budget, DeviceBudget
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import HOST, ModelShape, Reads, Usage, combined, usage_on
from fitserve.fit.plan import EngineRefusesError
from fitserve.fit.planner.planner import make_plan
from fitserve.fit.settings import RequestedSettings, is_quantized, kv_bits
from fitserve.fit.sizes import GiB, MiB


@dataclass(frozen=True)
class Toy:
    shape: ModelShape
    layer: int = 128 * MiB
    experts: int = 0  # bytes in each block
    cache_per_token: int = 4096  # in each block, at 16 bits
    projector: int = 0
    draft: int = 0

    def __post_init__(self):
        shape = self.shape
        reads = Reads(
            layers=(self.layer,) * shape.layers,
            experts=(self.experts // 16,) * shape.blocks + (0,),
            ffn=(self.ffn,) * shape.blocks + (0,),
            head=2 * self.layer * shape.has_head,
            cache_a_token=self.cache_per_token * shape.blocks,
            matrix=(0, 0, 0),
            parameters=2 * self.layer * shape.blocks,
            expert_parameters=2 * self.experts // 16 * shape.blocks,
            active_share=1 / 16 if self.experts else 1,
            queries_a_key=4,
        )
        object.__setattr__(self, "shape", replace(shape, reads=reads))

    @property
    def ffn(self):
        """The part of a block's `layer` bytes that `cpu_ffn_layers` moves."""
        return 0 if self.experts else self.layer * 3 // 4

    def dry_run(self, s):
        if s.flash_attn == "off" and is_quantized(s.kv_type):
            raise EngineRefusesError("a quantized V cache needs flash attention")
        shape = self.shape
        homes = [HOST] * (shape.layers - s.gpu_layers)
        homes += [name for name, count in zip(s.devices, s.layer_split, strict=True) for _ in range(count)]
        cells = min(s.context, 1024 * s.parallel) if shape.sliding and not s.swa_full else s.context
        states = shape.recurrent * s.parallel * (1 + s.rollback) * 8 * MiB
        cache = int(cells * self.cache_per_token * kv_bits(s.kv_type) / 16) + states
        weights, parts = [(HOST, 200 * MiB)], []
        for index, home in enumerate(homes):
            on_host = self.ffn * (index < s.cpu_ffn_layers)
            weights += [(home, self.layer - on_host), (HOST, on_host)]
            if index < shape.blocks:
                weights.append((HOST if index < s.cpu_moe_layers else home, self.experts))
                parts.append(Usage(home, cache=cache))
        parts += [Usage(home, size, mapped=size * (home == HOST and s.load_mode == "mmap")) for home, size in weights]
        workspace = s.ubatch * (200_000 + 2 * s.context) + s.outputs * MiB // 2
        computing = s.devices if s.gpu_layers or s.op_offload else ()
        is_pipelined = s.pipeline and len(s.devices) > 1 and s.all_on_gpus(shape.layers)
        copies = 3 * 2 * s.ubatch * s.context * is_pipelined  # of the attention's mask
        parts += [Usage(name, compute=workspace + copies) for name in computing]
        parts.append(Usage(HOST, compute=workspace // 2))
        last = s.devices[-1] if s.devices else HOST
        parts.append(Usage(last, weights=self.draft * s.draft + self.layer * s.mtp, cache=s.moe_cache))
        parts.append(Usage(last if s.projector_on_gpu else HOST, weights=self.projector))
        return combined(parts)

    def plan(self, budget, ceilings=None, **requested):
        return make_plan(RequestedSettings(**requested), self.shape, budget, ceilings or Ceilings(), self.dry_run)


DENSE = Toy(ModelShape(blocks=32, trained_context=131072))
MOE = Toy(ModelShape(blocks=48, trained_context=262144, experts=128), 12 * MiB, 324 * MiB, 2048)
SLIDING = Toy(ModelShape(blocks=48, trained_context=262144, sliding=True))
RECURRENT = Toy(ModelShape(blocks=32, trained_context=1048576, recurrent=True), cache_per_token=1024)
HEADED = Toy(replace(RECURRENT.shape, has_head=True, takes_rollback=True), cache_per_token=1024)
HYBRID = Toy(replace(RECURRENT.shape, takes_rollback=True), cache_per_token=1024)
EMBEDDING = Toy(ModelShape(blocks=12, trained_context=32768, embedding=True))
WITH_DRAFT = Toy(replace(DENSE.shape, has_draft=True, has_projector=True), projector=GiB, draft=GiB)


def machine(*gpus, ram=64, limited=False, gbps=()):
    """Sizes in GiB."""
    rated = {index: speed * 1e9 for index, speed in enumerate(gbps) if speed}
    devices = tuple(DeviceBudget(f"GPU{i}", int(size * GiB), bandwidth=rated.get(i)) for i, size in enumerate(gpus))
    return Budget(devices, int(ram * GiB), limited)


def fits(memory, budget, *, paging=False, prompt_cache=0):
    host = usage_on(memory, HOST)
    on_host = (host.anonymous if paging else host.total) + prompt_cache
    return on_host <= budget.host and all(usage_on(memory, d.name).total <= d.bytes for d in budget.devices)
