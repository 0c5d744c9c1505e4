"""Hide GPUs from a worker, and translate the names that it then has for the rest.

The engine touches its first GPU whichever it uses, and renumbers those that it sees.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from fitserve.fit.causes import Failure
from fitserve.fit.memory import CARD_BACKENDS

CARD_NAME = re.compile(rf"({'|'.join(CARD_BACKENDS)})(\d+)")


class CardView(NamedTuple):
    cards: tuple[str, ...] = ()  # by the names that they have with none hidden; none hides nothing

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """A list that the user has set is narrowed, whether it holds numbers or ids."""
        if not self.cards:
            return {}
        variable = f"{CARD_BACKENDS[_parts(self.cards[0])[0]].upper()}_VISIBLE_DEVICES"
        listed = inherited.get(variable) or inherited.get("CUDA_VISIBLE_DEVICES")  # HIP reads that one too
        indices = [_parts(card)[1] for card in self.cards]
        return {variable: ",".join(listed.split(",")[index].strip() if listed else str(index) for index in indices)}

    def engine_name(self, card: str) -> str:
        return f"{_parts(card)[0]}{self.cards.index(card)}" if self.cards else card

    def usual_name(self, device: str | None) -> str | None:
        """Of a device that the engine's log names."""
        found = CARD_NAME.fullmatch(device or "")
        return self.cards[int(found[2])] if found and int(found[2]) < len(self.cards) else device

    def usual_number(self, number: int) -> int:
        return _parts(self.cards[number])[1] if number < len(self.cards) else number


EVERY_CARD = CardView()


def _parts(card: str) -> tuple[str, int]:
    found = CARD_NAME.fullmatch(card)
    assert found, "the engine names a card by its backend and its number"
    return found[1], int(found[2])


_NAME = re.compile(rf"(?<![\w/\\.-]){CARD_NAME.pattern}(?!\d|[.-]\w)")  # but not within a file's name
_NUMBER = re.compile(r"\b([Dd]evice:? |pool\[)(\d{1,3})\b")
_OTHER_BACKEND = re.compile(r"vulkan|sycl|opencl|metal|rpc|endpoint|- device", re.IGNORECASE)
_REMOTE = re.compile(r"\bRPC(\d+)\[(\S+)\]")


def in_usual_names(text: str, view: CardView) -> str:
    """Only for the engine's own text, and only once: a name that is already right would be changed."""

    def renumbered(found: re.Match[str]) -> str:
        return found[1] + str(view.usual_number(int(found[2])))

    def renamed(line: str) -> str:
        line = _NAME.sub(lambda found: view.usual_name(found[0]) or "", line)
        return line if _OTHER_BACKEND.search(line) else _NUMBER.sub(renumbered, line)

    return _REMOTE.sub(r"\2/\1", "\n".join(map(renamed, text.split("\n"))))


def with_usual_names(failure: Failure, view: CardView, local: Collection[str]) -> Failure:
    """Of a failure that was read from the engine's log. `local` are the devices that the worker has reported."""
    device = failure.device and _of_a_backend_in_use(in_usual_names(failure.device, view), local)
    return replace(failure, device=device, words=in_usual_names(failure.words, view))


def _of_a_backend_in_use(device: str, local: Collection[str]) -> str:
    """Other backends borrow CUDA's messages, which give only a number."""
    found = CARD_NAME.fullmatch(device)
    if not found or any(name.startswith(found[1]) for name in local):
        return device
    numbered = [name for name in local if re.fullmatch(rf"\D+{found[2]}", name)]
    return next(filter(CARD_NAME.fullmatch, numbered), numbered[0] if numbered else device)
