"""What a dry run shows only in the engine's log."""

import re

from fitserve.fit.settings import KV_BITS, Settings, kv_types
from fitserve.fit.sizes import MiB

CACHE = re.compile(r"llama_kv_cache: size = *([\d.]+) MiB \( *\d+ cells, *([1-9]\d*) layers")
AMD = re.compile("AMD|RADV|Radeon")


def graph_splits(log: str) -> int:
    """How often a step passes from one backend to another."""
    return int(found[-1]) if (found := re.findall(r"splits = (\d+)", log)) else 0


def vulkan_attention_bytes(log: str, settings: Settings, description: str) -> int:
    """Vulkan copies one layer's K and V to a buffer of its own, as f16. It grows as the cache fills."""
    bits = [KV_BITS[name] for name in kv_types(settings.kv_type)]
    converts = max(bits) < 16 and settings.ubatch >= 64
    reorders = bits == [16, 16] and settings.ubatch >= 256 and AMD.search(description)
    if settings.flash_attn == "off" or not (converts or reorders):
        return 0
    layer_mib = max((float(size) / int(layers) for size, layers in CACHE.findall(log)), default=0)
    return round(layer_mib * MiB * 32 / sum(bits))
