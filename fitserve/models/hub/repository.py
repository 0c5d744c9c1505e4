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

from fitserve.models import companions, names
from fitserve.models.cache import IMPORTS, downloads_of, imported_file
from fitserve.models.download import require_space, say, take_turn
from fitserve.models.errors import ModelError
from fitserve.models.header import read_header
from fitserve.models.hub.cached_copy import COMMIT, chosen_file, exact_copy, is_import, likely_copies
from fitserve.models.hub.choice import quantizations, short_name
from fitserve.models.hub.fetch import Answer, Fetched, Offer, Request, TooLarge, Undecided
from fitserve.models.hub.pulls import Pull, record_pull
from fitserve.models.hub.snapshot import AT_ONCE, Snapshot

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
        raise ModelError("; ".join(_explain(request, error))) from error


def _get(request: Request) -> Answer:
    cached = None if request.every_quant else exact_copy(request)
    if cached and request.hub_use != "update":
        if request.hub_use == "never" or constants.HF_HUB_OFFLINE:
            return _take(request, cached, may_ask_hub=False)
        return _take(request, _with_listing(request, cached))
    if request.hub_use == "never":
        raise ModelError(f"{request.repository} is not in the cache; get it with `fitserve pull`")
    try:
        latest = _ask_hub(request, request.revision or "main", RETRIES, constants.HF_HUB_ETAG_TIMEOUT)
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:
        return _without_hub(request, cached, error)
    if not cached:
        return _take(request, latest)
    try:
        return _take(request, latest, replaces_a_copy=True)
    except Exception as error:
        problem = str(error) if isinstance(error, ModelError) else "; ".join(_explain(request, error))
        raise ModelError(f"the copy in the cache stays in use, since its update failed: {problem}") from error


def _ask_hub(request: Request, revision: str, retries: int, seconds: float) -> Snapshot:
    """A busy hub is asked again. One that cannot be reached is not, since the cache or an error is quicker."""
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
    inside = [file for file in files if not file.is_absolute() and ".." not in file.parts]
    return Snapshot(request.repository, info["sha"], inside, Path(request.stand_ins) if request.stand_ins else None)


def _with_listing(request: Request, cached: Snapshot) -> Snapshot:
    """Another program may have fetched the model without its projector, which only the commit's listing shows."""
    if cached.is_listed or is_import(request, cached.files):
        return cached
    with contextlib.suppress(Exception):
        listed = _ask_hub(request, cached.commit, 0, LISTING_SECONDS)
        if listed.commit == cached.commit and chosen_file(request, listed.files) == chosen_file(request, cached.files):
            return listed
    return cached


def _without_hub(request: Request, cached: Snapshot | None, error: Exception) -> Answer:
    for snapshot in [cached] if cached else likely_copies(request):
        with contextlib.suppress(ModelError):
            if all(map(snapshot.needs_no_hub, _weights_wanted(request, snapshot))):
                answer = _take(request, snapshot, may_ask_hub=False)
                say(f"{_explain(request, error)[0]}; using the copy in the cache")
                return answer
    raise error


def _weights_wanted(request: Request, snapshot: Snapshot) -> list[PurePosixPath]:
    """Raises `ModelError` if the snapshot cannot answer the request."""
    if is_import(request, snapshot.files):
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


def _take(request: Request, snapshot: Snapshot, *, replaces_a_copy: bool = False, may_ask_hub: bool = True) -> Answer:
    if request.projector and PurePosixPath(request.projector) not in snapshot.files:
        raise ModelError(
            f"the projector {request.projector} is neither on disk nor in {request.repository}; check the name"
        )
    if request.every_quant:
        return _offers(request, snapshot)
    if is_import(request, snapshot.files):
        is_new = not imported_file(request.repository, snapshot.commit).exists()
        model = _imported(snapshot, None if request.is_auto else request.quant)
        _record(request, snapshot, "", downloaded=is_new)
        return Fetched(str(model), request.projector and str(snapshot.file(request.projector)))
    chosen = chosen_file(request, snapshot.files)
    if not chosen:
        return Undecided()

    due = 0
    if not request.stand_ins:
        size, due = snapshot.sizes(_shards(snapshot, chosen))
        require_space(downloads_of(request.repository), due, f"{request.repository}/{chosen}")
        if due and request.most_bytes is not None and size > request.most_bytes:
            return TooLarge(chosen.name, size)
    # An update that lost the projector would break what worked.
    fetched = _files(request, snapshot, chosen, needs_companions=replaces_a_copy, may_ask_hub=may_ask_hub)
    _record(request, snapshot, str(chosen), downloaded=due > 0)
    return fetched


def _shards(snapshot: Snapshot, model: PurePosixPath) -> list[PurePosixPath]:
    if missing := [shard for shard in names.shards(model) if shard not in snapshot.files]:
        raise ModelError(f"{snapshot.repository} lacks {missing[0]}; name another quantization")
    return names.shards(model)


def _files(
    request: Request, snapshot: Snapshot, model: PurePosixPath, *, needs_companions: bool, may_ask_hub: bool = True
) -> Fetched:
    first = snapshot.together(shards := _shards(snapshot, model))
    for shard in shards:
        read_header(first.with_name(shard.name))

    def best_of(found: Sequence[PurePosixPath]) -> str | None:
        """Nobody named them, so the model goes without one that cannot be had."""
        here = list(filter(snapshot.needs_no_hub, found))
        if not here and not (found and may_ask_hub):
            return None
        file = (here or found)[0]
        try:
            path = snapshot.file(file)
            read_header(path)
        except Exception as error:
            if needs_companions:
                raise
            problem = str(error) if isinstance(error, ModelError) else _explain(request, error)[0]
            say(f"going without {file}: {problem}")
            return None
        return str(path)

    projector = head = None
    if request.projector:
        projector = str(snapshot.file(request.projector))
    elif request.find_projector:
        projector = best_of(companions.projectors_for(model, snapshot.files, one_repository=True))
    if request.find_head:
        heads = companions.heads_for(model, snapshot.files)
        head = best_of([file for file in heads if not _is_whole_model(snapshot, file, model)])
    return Fetched(str(first), projector, head)


def _is_whole_model(snapshot: Snapshot, head: PurePosixPath, model: PurePosixPath) -> bool:
    """Only its size can tell before a download. If the hub does not say that, nothing is fetched for it."""
    if not names.may_be_whole(head) or snapshot.is_downloaded(head):
        return False
    with contextlib.suppress(Exception):
        return 2 * snapshot.sizes([head])[0] > snapshot.sizes(names.shards(model))[0]
    return True


def _offers(request: Request, snapshot: Snapshot) -> list[Offer]:
    """Trouble with the hub fails them all, since a choice among the rest would be another one."""
    models = names.models_among(snapshot.files)
    files, usual = quantizations(request.repository, models) if models else ([], None)
    if len(files) < 2:
        return []

    def offer(file: PurePosixPath) -> Offer:
        fetched: Fetched | str
        try:
            fetched = _files(request, snapshot, file, needs_companions=False)
        except ModelError as error:
            fetched = str(error)
        return Offer(short_name(file, models), str(file), file == usual, fetched)

    _read_companions(request, snapshot, files)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(offer, files))


def _read_companions(request: Request, snapshot: Snapshot, models: list[PurePosixPath]) -> None:
    """First and once, since the quantizations share them."""
    wanted = [PurePosixPath(request.projector)] if request.projector else []
    for model in models:
        if request.find_projector:
            wanted += companions.projectors_for(model, snapshot.files, one_repository=True)[:1]
        if request.find_head:
            wanted += companions.heads_for(model, snapshot.files)[:1]
    for file in dict.fromkeys(wanted):
        with contextlib.suppress(ModelError):
            snapshot.file(file)


def _imported(snapshot: Snapshot, quant: str | None) -> Path:
    repository, target = snapshot.repository, imported_file(snapshot.repository, snapshot.commit)
    advice = f"use a GGUF repository, often named like {repository.partition('/')[2]}-GGUF"
    if not target.exists() and not any(file.suffix == ".safetensors" for file in snapshot.files):
        raise ModelError(f"{repository} has neither GGUF nor safetensors weights; {advice}")
    if quant and quant.upper() != "Q8_0":
        raise ModelError(f"{repository} has no GGUF files and can be imported only as Q8_0; drop :{quant}, or {advice}")
    if not target.exists():
        from fitserve.models.importer.convert import import_model  # numpy and gguf are slow to import
        from fitserve.models.importer.sources import Unsupported

        if snapshot.stand_ins:
            target = snapshot.stand_ins / repository / snapshot.commit / IMPORTS / target.name
        with take_turn(target.with_name(".lock"), f"importing {repository}"):
            try:
                if not target.exists():
                    import_model(snapshot.optional, target, header_only=bool(snapshot.stand_ins))
            except Unsupported as reason:
                raise ModelError(f"cannot import {repository}: {reason}; {advice}") from reason
    return target


def _record(request: Request, snapshot: Snapshot, file: str, *, downloaded: bool) -> None:
    """Only once the model is whole, so that a broken-off update leaves the last good copy in use."""
    if request.stand_ins or request.hub_use == "never":
        return
    revision = request.revision or "main"
    listing = list(map(str, snapshot.files)) if snapshot.is_listed else None
    record_pull(request.repository, Pull(revision, snapshot.commit, file), listing, downloaded=downloaded)
    reference = downloads_of(snapshot.repository) / "refs" / revision
    with contextlib.suppress(OSError):  # a read-only cache still serves
        if revision != snapshot.commit and (downloaded or request.hub_use == "update" or not reference.exists()):
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(snapshot.commit)


def _explain(request: Request, error: Exception) -> tuple[str, str]:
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
