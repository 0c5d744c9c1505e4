"""Get a repository's model: the cached copy if there is one, and from the hub for a first start or an update."""

import contextlib
import errno
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    validate_repo_id,
)

from fitserve.fit.sizes import mib
from fitserve.models import companions, names
from fitserve.models.cache import IMPORTS, hub_cache_folder, imported_file
from fitserve.models.errors import ModelError
from fitserve.models.gguf import read_header
from fitserve.models.hub.choice import quantizations, short_name
from fitserve.models.hub.download import announced_lock, require_space, tell_user
from fitserve.models.hub.fetch import Answer, Fetched, Offer, Request, TooLarge, Undecided
from fitserve.models.hub.pulls import Pull, record_pull
from fitserve.models.hub.snapshot import (
    AT_ONCE,
    COMMIT,
    Snapshot,
    chosen_file,
    find_cached,
    needs_import,
    offline_candidates,
)

RETRIES = 5  # the hub's client waits 1, 2, 4, 8 and 8 s, or as long as the hub asks
LISTING_SECONDS = 2  # for a cached model, whose start must not wait for the hub


def get(request: Request) -> Answer:
    if request.revision and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", request.revision):
        raise ModelError(f"{request.revision!r} is not a revision; give a branch, a tag or a commit")
    try:
        return _get(request)
    except ModelError:
        raise
    except Exception as error:  # the client's transport errors have no stable base class
        raise ModelError(_describe(request, error)) from error


def _get(request: Request) -> Answer:
    cached = None if request.every_quant else find_cached(request)
    if cached and request.hub_use != "update":
        if request.hub_use == "never" or constants.HF_HUB_OFFLINE:
            return _answer_from(request, cached, may_ask_hub=False)
        return _answer_from(request, _with_listing(request, cached))
    if request.hub_use == "never":
        raise ModelError(f"{request.repository} is not in the cache; get it with `fitserve pull`")
    try:
        latest = _list_commit(request, request.revision or "main", RETRIES, constants.HF_HUB_ETAG_TIMEOUT)
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:
        return _from_cache_alone(request, cached, error)
    if not cached:
        return _answer_from(request, latest)
    try:
        return _answer_from(request, latest, replaces_a_copy=True)
    except Exception as error:
        problem = _describe(request, error)
        raise ModelError(f"the copy in the cache stays in use, since its update failed: {problem}") from error


def _list_commit(request: Request, revision: str, retries: int, seconds: float) -> Snapshot:
    """Ask the hub which commit a revision means, and what files that has.

    A busy hub is asked again. One that cannot be reached is not, since the cache or an error is quicker.
    """
    validate_repo_id(request.repository)
    url = f"{constants.ENDPOINT}/api/models/{request.repository}"
    if revision != "main":
        url += f"/revision/{quote(revision, safe='')}"
    response = http_backoff(
        "GET", url, headers=build_hf_headers(), timeout=min(seconds, 600), max_retries=retries, retry_on_exceptions=()
    )
    hf_raise_for_status(response)
    info = response.json()
    if not COMMIT.fullmatch(info.get("sha") or ""):
        raise ValueError("its answer names no commit")
    files = [PurePosixPath(file["rfilename"]) for file in info.get("siblings") or ()]
    safe = [file for file in files if not file.is_absolute() and ".." not in file.parts]
    stand_ins = Path(request.stand_ins) if request.stand_ins else None
    return Snapshot(request.repository, info["sha"], safe, stand_ins)


def _with_listing(request: Request, cached: Snapshot) -> Snapshot:
    """Add the commit's listing if the hub answers at once: another program may have left the projector behind."""
    if cached.is_listed or needs_import(request, cached.files):
        return cached
    with contextlib.suppress(Exception):
        listed = _list_commit(request, cached.commit, 0, LISTING_SECONDS)
        if listed.commit == cached.commit and chosen_file(request, listed.files) == chosen_file(request, cached.files):
            return listed
    return cached


def _from_cache_alone(request: Request, cached: Snapshot | None, error: Exception) -> Answer:
    """Answer without the hub, or raise the error that asking it gave."""
    for snapshot in [cached] if cached else offline_candidates(request):
        with contextlib.suppress(ModelError):
            if all(map(snapshot.needs_no_hub, _weights_wanted(request, snapshot))):
                answer = _answer_from(request, snapshot, may_ask_hub=False)
                tell_user(f"{_cause_and_fix(request, error)[0]}; using the copy in the cache")
                return answer
    raise error


def _weights_wanted(request: Request, snapshot: Snapshot) -> list[PurePosixPath]:
    """The files that the request needs of this commit. Raises `ModelError` if the commit cannot answer it."""
    if needs_import(request, snapshot.files):
        if imported_file(request.repository, snapshot.commit).exists():
            return []
        return [file for file in snapshot.files if file.suffix == ".safetensors"]
    if request.every_quant:
        if not snapshot.is_listed and request.is_auto:
            raise ModelError("the cache shows only some of the files, so no choice can be made")
        return names.models_among(snapshot.files)
    file = chosen_file(request, snapshot.files)
    if not file:
        raise ModelError("no choice has been made")
    return names.shards(file)


def _answer_from(
    request: Request, snapshot: Snapshot, *, replaces_a_copy: bool = False, may_ask_hub: bool = True
) -> Answer:
    if request.projector and PurePosixPath(request.projector) not in snapshot.files:
        raise ModelError(
            f"the projector {request.projector} is neither on disk nor in {request.repository}; check the name"
        )
    if request.every_quant:
        return _all_quantizations(request, snapshot)
    if needs_import(request, snapshot.files):
        is_new = not imported_file(request.repository, snapshot.commit).exists()
        model = _import(snapshot, None if request.is_auto else request.quant)
        _record_pull(request, snapshot, "", downloaded=is_new)
        projector = str(snapshot.get(request.projector)) if request.projector else None
        return Fetched(str(model), projector)
    chosen = chosen_file(request, snapshot.files)
    if not chosen:
        return Undecided()

    missing = 0
    if not request.stand_ins:
        size, missing = snapshot.sizes(_shards(snapshot, chosen))
        require_space(hub_cache_folder(request.repository), missing, f"{request.repository}/{chosen}")
        if missing and request.most_bytes is not None and size > request.most_bytes:
            return TooLarge(chosen.name, size)
    # An update that lost the projector would break what worked.
    fetched = _fetch_model(request, snapshot, chosen, needs_companions=replaces_a_copy, may_ask_hub=may_ask_hub)
    _record_pull(request, snapshot, str(chosen), downloaded=missing > 0)
    return fetched


def _shards(snapshot: Snapshot, model: PurePosixPath) -> list[PurePosixPath]:
    shards = names.shards(model)
    for shard in shards:
        if shard not in snapshot.files:
            raise ModelError(f"{snapshot.repository} lacks {shard}; name another quantization")
    return shards


def _fetch_model(
    request: Request, snapshot: Snapshot, model: PurePosixPath, *, needs_companions: bool, may_ask_hub: bool = True
) -> Fetched:
    """Get a model's shards, its projector and its head, and check their headers."""
    shards = snapshot.get_all(_shards(snapshot, model))
    headers = [read_header(shard) for shard in shards]

    def fetch_best(candidates: Sequence[PurePosixPath]) -> str | None:
        """Prefer one that is cached. Nobody named these, so the model goes without one that cannot be had."""
        cached = [file for file in candidates if snapshot.needs_no_hub(file)]
        available = cached or (candidates if may_ask_hub else [])
        if not available:
            return None
        try:
            path = snapshot.get(available[0])
            read_header(path)
        except Exception as error:
            if needs_companions:
                raise
            problem = str(error) if isinstance(error, ModelError) else _cause_and_fix(request, error)[0]
            tell_user(f"going without {available[0]}: {problem}")
            return None
        return str(path)

    projector = head = None
    if request.projector:
        projector = str(snapshot.get(request.projector))
    elif request.find_projector:
        projector = fetch_best(companions.projectors_for(model, snapshot.files, one_repository=True))
    if request.find_head:
        heads = companions.heads_for(model, snapshot.files)
        if any(header.has_tensor("blk.N.nextn.") for header in headers):  # its own head would be used anyway
            heads = [file for file in heads if names.draft_kind(file) == "mtp"]
        head = fetch_best([file for file in heads if not _is_whole_model(snapshot, file, model)])
    return Fetched(str(shards[0]), projector, head)


def _is_whole_model(snapshot: Snapshot, head: PurePosixPath, model: PurePosixPath) -> bool:
    """Whether a file that is named like a head is over half the model's size, or the hub does not say how large."""
    if not names.may_be_whole(head) or snapshot.is_downloaded(head):
        return False
    with contextlib.suppress(Exception):
        head_size, _ = snapshot.sizes([head])
        model_size, _ = snapshot.sizes(names.shards(model))
        return 2 * head_size > model_size
    return True


def _all_quantizations(request: Request, snapshot: Snapshot) -> list[Offer]:
    """Offer every quantization. Trouble with the hub fails them all, since a choice among the rest could differ."""
    models = names.models_among(snapshot.files)
    if not models:
        return []
    files, usual = quantizations(request.repository, models)
    if len(files) < 2:
        return []

    def offer(file: PurePosixPath) -> Offer:
        fetched: Fetched | str
        try:
            fetched = _fetch_model(request, snapshot, file, needs_companions=False)
        except ModelError as error:
            fetched = str(error)
        return Offer(short_name(file, models), str(file), file == usual, fetched)

    _read_companions(request, snapshot, files)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(offer, files))


def _read_companions(request: Request, snapshot: Snapshot, models: list[PurePosixPath]) -> None:
    """Get the projectors and heads before the threads start, since the quantizations share them."""
    wanted = [PurePosixPath(request.projector)] if request.projector else []
    for model in models:
        if request.find_projector:
            wanted += companions.projectors_for(model, snapshot.files, one_repository=True)[:1]
        if request.find_head:
            wanted += companions.heads_for(model, snapshot.files)[:1]
    for file in dict.fromkeys(wanted):
        with contextlib.suppress(ModelError):
            snapshot.get(file)


def _import(snapshot: Snapshot, quant: str | None) -> Path:
    """Convert the commit's safetensors to a GGUF file, unless that has been done."""
    repository = snapshot.repository
    target = imported_file(repository, snapshot.commit)
    advice = f"use a GGUF repository, often named like {repository.partition('/')[2]}-GGUF"
    if not target.exists() and not any(file.suffix == ".safetensors" for file in snapshot.files):
        raise ModelError(f"{repository} has neither GGUF nor safetensors weights; {advice}")
    if quant and quant.upper() != "Q8_0":
        raise ModelError(f"{repository} has no GGUF files and can be imported only as Q8_0; drop :{quant}, or {advice}")
    if target.exists():
        return target

    # numpy and gguf are slow to import.
    from fitserve.models.importer.checkpoint import Unsupported
    from fitserve.models.importer.convert import Conversion

    if snapshot.stand_ins:
        target = snapshot.stand_ins / repository / snapshot.commit / IMPORTS / target.name
    with announced_lock(target.with_name(".lock"), f"importing {repository}"):
        if target.exists():
            return target
        try:
            conversion = Conversion(snapshot.get_if_present, target)
            if not snapshot.stand_ins:
                require_space(target.parent, conversion.size, target.name)
                tell_user(f"importing as {target.name}, {mib(conversion.size)}; this happens once")
            conversion.write(header_only=bool(snapshot.stand_ins))
        except Unsupported as reason:
            raise ModelError(f"cannot import {repository}: {reason}; {advice}") from reason
    return target


def _record_pull(request: Request, snapshot: Snapshot, file: str, *, downloaded: bool) -> None:
    """Record which commit the name now means. This comes last, so that a broken update leaves the old copy in use."""
    if request.stand_ins or request.hub_use == "never":
        return
    revision = request.revision or "main"
    listing = list(map(str, snapshot.files)) if snapshot.is_listed else None
    record_pull(request.repository, Pull(revision, snapshot.commit, file), listing, downloaded=downloaded)
    # The hub's other clients go by this reference.
    reference = hub_cache_folder(snapshot.repository) / "refs" / revision
    with contextlib.suppress(OSError):  # a read-only cache still serves
        should_move = downloaded or request.hub_use == "update" or not reference.exists()
        if should_move and revision != snapshot.commit:
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(snapshot.commit)


def _describe(request: Request, error: Exception) -> str:
    return str(error) if isinstance(error, ModelError) else "; ".join(_cause_and_fix(request, error))


def _cause_and_fix(request: Request, error: Exception) -> tuple[str, str]:
    name = request.repository
    match error:
        case errors.HFValidationError():
            return f"{name} is not a valid repository name", "write it as org/repo[:QUANT]"
        case errors.GatedRepoError():
            return f"{name} is gated", "accept its terms on its hub page and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {request.revision or 'main'}", "give one of its branches, tags or commits"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"{name} is neither a file nor a repository open to you",
                "check the name; a private one needs HF_TOKEN",
            )
        case errors.OfflineModeIsEnabled():
            return f"HF_HUB_OFFLINE keeps {name} from being downloaded", "it is not in the cache, so unset that once"
        case OSError(filename=filename, strerror=reason, errno=number) if filename or number == errno.ENOSPC:
            return f"cannot store {name}: {reason} ({filename or constants.HF_HOME})", "set HF_HOME to another folder"
    words = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    return f"cannot get {name} from the hub ({words})", "check the network and run the command again"
