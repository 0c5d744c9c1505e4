"""Spell a plan as llama-server's flags, which fitserve also reads back to the same plan."""

from collections.abc import Mapping

from fitserve.fit.memory import ModelShape
from fitserve.fit.planner.defaults import usual_speculation
from fitserve.fit.settings import ROWS, Settings
from fitserve.models.cache import IMPORTS
from fitserve.planning.locator import Locator
from fitserve.protocol.messages import ModelFiles

Flags = dict[str, object]  # True is a flag without a value; None and False leave it out


async def llama_args(locator: Locator, files: ModelFiles, settings: Settings, shape: ModelShape) -> list[str]:
    """Return the flags. Files that only stand in for a download are downloaded, unless llama-server can fetch them."""
    has_stand_ins = any(path.startswith(f"{locator.stand_ins}/") for path in files.stamps)
    model_flags = _hub_flags(locator, files)
    if has_stand_ins and not model_flags:
        files = (await Locator(locator.chosen_model, locator.policy).locate()).files
    return _as_words((model_flags or {"-m": files.model}) | _plan_flags(files, settings, shape))


def _hub_flags(locator: Locator, files: ModelFiles) -> Flags | None:
    """Name a file that is not downloaded by its repository, if that is all that llama-server needs."""
    hub = locator.hub
    if not hub or not files.model.startswith(f"{locator.stand_ins}/"):
        return None
    _commit, _, file = files.model.removeprefix(f"{locator.stand_ins}/{hub.repository}/").partition("/")
    has_companions = files.projector or files.head or files.draft
    is_pinned = hub.revision or locator.model.revision
    is_imported = file.startswith(f"{IMPORTS}/")
    if has_companions or is_pinned or is_imported:
        return None
    return {"-hf": hub.repository, "-hff": file, "--no-mmproj": True}


def _plan_flags(files: ModelFiles, settings: Settings, shape: ModelShape) -> Flags:
    flags: Flags = {"--fit": "off", "--kv-unified": True}
    for name, row in ROWS.items():
        if isinstance(row.llama, str):
            flags[row.llama] = getattr(settings, name) or None
        elif row.llama:
            flags |= row.llama(settings)

    remote = [name for name in settings.devices if "/" in name]
    nodes = dict.fromkeys(name.rpartition("/")[0] for name in remote)
    devices = [f"RPC{remote.index(name)}" if name in remote else name for name in settings.devices]
    flags["--rpc"] = ",".join(nodes) or None
    flags["--device"] = ",".join(devices) or "none"
    flags["--embeddings"] = shape.embedding
    flags["--mmproj"] = files.projector
    flags["--no-mmproj-offload"] = bool(files.projector) and not settings.projector_on_gpu
    if settings.draft:
        flags["-md"] = files.draft
    elif settings.mtp:
        flags["-md"] = files.head
    if settings.mtp:
        flags["--spec-type"] = f"draft-{shape.head_kind}"

    # llama-server needs none of these, but without them fitserve would choose otherwise.
    if settings.cpu_moe_layers and not settings.moe_cache:
        flags["--moe-cache-mib"] = 0
    if settings.moe_cache and settings.load_mode == "mmap":
        flags["--load-mode"] = "mmap"
    if settings.speculation != usual_speculation(shape):
        flags |= {"--spec-draft-n-max": settings.speculation} if settings.speculation else {"--spec-type": "none"}
    if shape.has_head and settings.speculation and not settings.mtp:
        flags["--spec-type"] = "draft-simple" if settings.draft else "ngram-simple"

    flags["--lora-scaled"] = ",".join(f"{adapter.path}:{adapter.scale:g}" for adapter in files.adapters) or None
    return flags


def _as_words(flags: Mapping[str, object]) -> list[str]:
    words = []
    for flag, value in flags.items():
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words
