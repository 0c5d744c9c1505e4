"""Tell which cards are worth using: the fastest, and of those the fewest that hold a plan.

Cards are ranked by their rated bandwidth, which is the same at every start. Unless all have one, they count as alike.
"""

from collections.abc import Collection, Iterator
from itertools import combinations

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.memory import HOST
from fitserve.fit.plan import Plan
from fitserve.fit.settings import REPORTED, RequestedSettings, Settings, is_lower

ABOUT_AS_FAST = 1.02
NOTABLE_GAIN = 1.1  # in speed, which is worth a reload, or lower automatic settings

KEEPS_TO_FASTER_CARDS = "to keep to the faster cards; --prefer context uses all"


def are_left_to_us(requested: RequestedSettings) -> bool:
    return not (requested.names("devices") or requested.pins("devices") or requested.tensor_split)


def ratings(cards: Collection[str], budget: Budget) -> dict[str, float]:
    rated = {device.name: device.bandwidth for device in budget.devices if device.bandwidth}
    if all(card in rated for card in cards):
        return {card: rated[card] for card in cards}
    return dict.fromkeys(cards, 1.0)


def gain(before: Settings, after: Settings, budget: Budget) -> float:
    """How many times as fast the cards of `after` read an average layer as those of `before`."""
    if not before.gpu_layers or not after.gpu_layers:
        return 1
    rating = ratings({*before.devices, *after.devices}, budget)

    def time_of(settings: Settings) -> float:
        shares = zip(settings.devices, settings.layer_split, strict=True)
        return sum(layers / rating[card] for card, layers in shares) / settings.gpu_layers

    return time_of(before) / time_of(after)


def moves_to_faster_cards(cards: Collection[str], budget: Budget) -> list[tuple[str, str]]:
    """Each card paired with a faster one. The slowest is emptied first, into the fastest first."""
    rating = ratings(cards, budget)
    pairs = combinations(sorted(cards, key=rating.__getitem__), 2)
    moves = [(slow, fast) for slow, fast in pairs if rating[fast] > rating[slow] * ABOUT_AS_FAST]
    return sorted(moves, key=lambda move: (rating[move[0]], -rating[move[1]]))


def uses_a_slower_card(plan: Plan) -> bool:
    """Whether layers would move to a faster card, if that had more room."""
    return any(slow in plan.settings.devices for slow, _ in moves_to_faster_cards(plan.wanted.devices, plan.budget))


def smaller_sets(plan: Plan, without: Collection[str]) -> Iterator[tuple[str, ...]]:
    """Fewer cards that might hold the plan, the fewest first: of each count, the fastest and then the roomiest."""
    budget = plan.budget
    cards = [card for card in plan.wanted.devices if budget.of(card) and card not in without]
    rating = ratings(cards, budget)
    # Among cards that are alike the first is taken, so that a few bytes more or less do not move the model.
    orders = sorted(cards, key=lambda card: -rating[card]), sorted(cards, key=lambda card: -budget.of(card))
    on_cards = [usage for usage in plan.memory if usage.device != HOST]
    least = sum(usage.weights for usage in on_cards)
    if not uses_a_slower_card(plan):  # then no smaller cache is worth it
        least += sum(usage.cache for usage in on_cards)
    for count in range(1, len(plan.settings.devices)):
        chosen = (tuple(card for card in cards if card in order[:count]) for order in orders)
        for subset in dict.fromkeys(chosen):
            if sum(map(budget.of, subset)) >= least:
                yield subset


def is_as_good(plan: Plan, than: Plan) -> bool:
    """Whether a plan on other cards is about as fast, and gives up nothing more."""
    ours, theirs = plan.settings, than.settings
    compared = (setting for setting in REPORTED if setting != "devices")
    gives_up_more = any(is_lower(name, getattr(ours, name), getattr(theirs, name)) for name in compared)
    return not gives_up_more and gain(ours, theirs, plan.budget) < ABOUT_AS_FAST


def traded_for_speed(plan: Plan, than: Plan, requested: RequestedSettings) -> Plan | None:
    """The plan with its reasons, if its cards are notably faster and it gives up only automatic settings for that."""
    further = [
        change
        for change in plan.changes
        if is_lower(change.setting, change.effective, getattr(than.settings, change.setting))
    ]
    loses_named = any(requested.names(change.setting) for change in further)
    if loses_named or gain(than.settings, plan.settings, plan.budget) < NOTABLE_GAIN:
        return None
    changes = [
        replace(change, reason=KEEPS_TO_FASTER_CARDS) if change in further else change for change in plan.changes
    ]
    return replace(plan, changes=tuple(changes))


def in_place_of(plan: Plan, fewer: Plan) -> Plan:
    """What `plan` gave up only for the faster cards' sake keeps that reason on fewer of them."""
    traded = {change.setting for change in plan.changes if change.reason == KEEPS_TO_FASTER_CARDS}
    changes = [
        replace(change, reason=KEEPS_TO_FASTER_CARDS) if change.setting in traded else change
        for change in fewer.changes
    ]
    return replace(fewer, wanted=plan.wanted, changes=tuple(changes))
