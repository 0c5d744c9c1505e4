"""The same fit as llama-server's flags."""

from fitserve.fit.settings import Settings, kv_types
from fitserve.fit.sizes import MiB
from fitserve.messages import ModelFiles

LOAD_MODES = {"mmap": "mmap", "mlock": "mmap+mlock", "direct-io": "dio", "none": "none"}


def llama_args(files: ModelFiles, settings: Settings, *, embedding: bool) -> list[str]:
    key_type, value_type = kv_types(settings.kv_type)
    remote = [name for name in settings.devices if "/" in name]
    devices = [f"RPC{remote.index(name)}" if name in remote else name for name in settings.devices]
    flags: dict[str, object] = {
        "-m": files.model,
        "--fit": "off",
        "-c": settings.context,
        "-b": settings.batch,
        "-ub": settings.ubatch,
        "-np": settings.parallel,
        "--kv-unified": True,
        "-ctk": key_type,
        "-ctv": value_type,
        "-fa": settings.flash_attn,
        "--rpc": ",".join(dict.fromkeys(name.rpartition("/")[0] for name in remote)) or None,
        "--device": ",".join(devices) or "none",
        "-ngl": settings.gpu_layers,
        "-ts": ",".join(map(str, settings.layer_split)) if len(devices) > 1 else None,
        "--n-cpu-moe": settings.cpu_moe_layers or None,
        "--moe-cache-mib": settings.moe_cache // MiB or None,
        "--cache-ram": settings.prompt_cache // MiB,
        "--load-mode": None if settings.load_mode == "mmap" else LOAD_MODES[settings.load_mode],
        "--rope-scaling": settings.rope_scaling,
        "--rope-scale": settings.rope_scale,
        "--swa-full": settings.swa_full,
        "--no-host": settings.no_host,
        "--no-op-offload": not settings.op_offload,
        "--no-repack": not settings.repacks,
        "--embeddings": embedding,
        "--mmproj": files.projector,
        "--no-mmproj-offload": bool(files.projector) and not settings.projector_on_gpu,
        "-md": files.draft if settings.draft else None,
    }
    given = ((flag, value) for flag, value in flags.items() if value is not None and value is not False)
    return [word for flag, value in given for word in ((flag,) if value is True else (flag, str(value)))]
