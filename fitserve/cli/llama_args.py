"""The same fit as llama-server's flags."""

from fitserve.fit.memory import ModelShape
from fitserve.fit.planner.defaults import usual_speculation
from fitserve.fit.settings import ROWS, Settings
from fitserve.protocol.messages import ModelFiles


def llama_args(
    files: ModelFiles, settings: Settings, shape: ModelShape, *, on_hub: tuple[str, str] | None = None
) -> list[str]:
    """`on_hub` is a repository and its file, in place of a path."""
    flags: dict[str, object] = (
        {"-hf": on_hub[0], "-hff": on_hub[1], "--no-mmproj": True} if on_hub else {"-m": files.model}
    )
    flags |= {"--fit": "off", "--kv-unified": True}
    for name, row in ROWS.items():
        if isinstance(row.llama, str):
            flags[row.llama] = getattr(settings, name) or None
        elif row.llama:
            flags |= row.llama(settings)
    remote = [name for name in settings.devices if "/" in name]
    devices = [f"RPC{remote.index(name)}" if name in remote else name for name in settings.devices]
    flags |= {
        "--rpc": ",".join(dict.fromkeys(name.rpartition("/")[0] for name in remote)) or None,
        "--device": ",".join(devices) or "none",
        "--embeddings": shape.embedding,
        "--mmproj": files.projector,
        "--no-mmproj-offload": bool(files.projector) and not settings.projector_on_gpu,
        "-md": files.draft if settings.draft else files.head if settings.mtp else None,
    }
    flags |= _where_ours_would_differ(settings, shape)
    flags["--lora-scaled"] = ",".join(f"{each.path}:{each.scale:g}" for each in files.adapters) or None
    given = ((flag, value) for flag, value in flags.items() if value is not None and value is not False)
    return [word for flag, value in given for word in ((flag,) if value is True else (flag, str(value)))]


def _where_ours_would_differ(settings: Settings, shape: ModelShape) -> dict[str, object]:
    """So that fitserve reads the flags back to the same plan."""
    flags: dict[str, object] = {"--moe-cache-mib": 0} if settings.cpu_moe_layers and not settings.moe_cache else {}
    if settings.speculation != usual_speculation(shape):
        flags |= {"--spec-draft-n-max": settings.speculation} if settings.speculation else {"--spec-type": "none"}
    if shape.has_head and settings.speculation and not settings.mtp:
        flags["--spec-type"] = "draft-simple" if settings.draft else "ngram-simple"
    return flags
