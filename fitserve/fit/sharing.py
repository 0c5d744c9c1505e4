"""Share one machine's memory among several models."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fitserve.fit.attempt import Value
from fitserve.fit.ladder import ROOMY_CONTEXT
from fitserve.fit.plan import Plan
from fitserve.fit.settings import is_lower
from fitserve.fit.wish import Wish

Bytes = Mapping[str, int]  # by device


class Claim(NamedTuple):
    model: str
    need: Bytes  # to serve without a sacrifice
    want: Bytes  # what it would take if it were alone
    must_stay: bool
    room: Bytes | None = None  # what there was for all models together


def sacrifices(plan: Plan, wish: Wish) -> set[tuple[str, Value]]:
    """What a plan gives up that is worth another model's memory. An automatic context past 32,768 is not."""

    def matters(setting: str) -> bool:
        if wish.names(setting):
            return True
        return plan.settings.context < ROOMY_CONTEXT if setting == "context" else setting != "prompt_cache"

    lost = {
        (change.setting, change.effective)
        for change in plan.changes
        if matters(change.setting) and is_lower(change.setting, change.effective, change.requested)
    }
    return lost | {("pages_from_disk", True)} if plan.pages_from_disk else lost


def share_out(claims: Sequence[Claim], budget: Bytes) -> dict[str, dict[str, int]]:
    """The models that stay loaded together, each with its bytes. What is left over goes by what each wants."""
    group = [claim for claim in claims if claim.must_stay] or list(claims[:1])
    for claim in claims:
        if claim not in group and all(_sum([*group, claim], "need", name) <= room for name, room in budget.items()):
            group.append(claim)

    def share(claim: Claim, name: str) -> int:
        needed, wanted = _sum(group, "need", name), _sum(group, "want", name)
        need, want = claim.need.get(name, 0), claim.want.get(name, 0)
        if needed > budget[name]:
            return need * budget[name] // needed
        if wanted <= budget[name]:
            return max(need, want)
        return need + (want - need) * (budget[name] - needed) // (wanted - needed)

    return {claim.model: {name: share(claim, name) for name in budget} for claim in claims if claim in group}


def _sum(claims: Sequence[Claim], amount: str, device: str) -> int:
    return sum(getattr(claim, amount).get(device, 0) for claim in claims)
