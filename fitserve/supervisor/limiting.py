"""Put new limits on memory into force: ask the models, share out what is allowed, and have each take its share."""

from collections.abc import Sequence

from fitserve.fit.budget import Limits, changes_in_words
from fitserve.fit.memory import HOST, footprints
from fitserve.fit.sharing import Claim, share_out
from fitserve.protocol.errors import BadInputError
from fitserve.supervisor.lifecycle import Lifecycle
from fitserve.supervisor.log_lines import LogLines
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.states import LOADED, LimitsChanged, State, TryLimits, Verdict

TRIES = 3  # a worker can die while it is asked


async def change_limits(models: Sequence[Lifecycle], neighbours: Neighbours, limits: Limits) -> None:
    """Raises `BadInputError` before anything has changed."""
    claims = await _claims(models, neighbours, limits)
    shares = share_out(claims, (claims and claims[-1].room) or {}) if len(claims) > 1 else {}

    def growth(model: Lifecycle) -> int:
        held = footprints(model.snapshot.memory)
        return sum(size - held.get(name, 0) for name, size in shares.get(model.spec.id, {}).items() if name != HOST)

    async def refit(model: Lifecycle) -> None:
        await _apply_when_answers_fit(model)
        # After a crash it is the recovery that plans under them.
        await neighbours.until(
            lambda: not _holds_memory(model) or bool((fit := model.snapshot.fit) and fit.limits == limits)
        )
        if _holds_memory(model):  # the share of one that is unloaded is kept until all have planned
            neighbours.has_refitted(model.spec.id)

    with neighbours.under_new_limits(limits, shares):
        for model in sorted(models, key=growth):  # memory must be given up before it is taken
            await refit(model)


async def _apply_when_answers_fit(model: Lifecycle) -> None:
    """The wait is here, and not in the model's task, which must go on serving and recovering."""
    try:
        while True:
            await model.ask(event := LimitsChanged())
            if not event.too_short:
                return
            LogLines(model.spec.id).limit_waits(event.too_short[0], model.requests.needed_context)
            await model.requests.until_all_fit(event.too_short[0])
    finally:
        model.requests.coming_context = None


async def _claims(models: Sequence[Lifecycle], neighbours: Neighbours, limits: Limits) -> list[Claim]:
    """Every model that is loaded, or loads at start, must be able to meet the limits. If there is none, any one."""
    askable = [each for each in models if not each.source.awaits_download and each.snapshot.state is not State.FAILED]
    bound = [each for each in askable if _holds_memory(each) or neighbours.is_resident(each.spec.id)]
    claims, refusal, change = [], "", changes_in_words(neighbours.limits, limits)
    for model in bound or askable:
        verdict = await _verdict(model, limits)
        refusal = verdict.refusal and f"{model.spec.id} cannot be served with {change}: {verdict.refusal}"
        if bound and verdict.claim:
            claims.append(verdict.claim._replace(must_stay=_holds_memory(model)))
        if refusal if bound else not refusal:
            break
    if refusal:
        raise BadInputError(f"{refusal}. The limits stay as they were.")
    return claims


async def _verdict(model: Lifecycle, limits: Limits) -> Verdict:
    for _ in range(TRIES):
        await model.ask(trial := TryLimits(limits))
        if trial.verdict.claim or trial.verdict.refusal:
            break
    return trial.verdict


def _holds_memory(model: Lifecycle) -> bool:
    return model.snapshot.state in LOADED or model.snapshot.state is State.LOADING
