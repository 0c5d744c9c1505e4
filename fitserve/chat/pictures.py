"""Carry pictures through a template that only handles text."""

import re
import secrets

from fitserve.chat.conversation import ChatError
from fitserve.chat.traced import to_texts
from fitserve.protocol.tokens import Part, Picture


class Pictures:
    """Each picture stands in the text as a random word, which no request can forge and no escaping changes."""

    def __init__(self) -> None:
        self._stem = f"picture{secrets.token_hex(16)}"
        self._pictures: list[Picture] = []

    def flatten(self, content: str | list[str | Picture] | None) -> str:
        if not isinstance(content, list):
            return content or ""
        pieces, after_text = [], False
        for part in content:
            if isinstance(part, Picture):
                pieces.append(f"{self._stem}{len(self._pictures)}x")
                self._pictures.append(part)
            else:
                pieces += ["\n", part] if after_text else [part]
            after_text = isinstance(part, str)
        return "".join(pieces)

    def without(self, text: str) -> str:
        return re.sub(rf"{self._stem}\d+x", "", text)

    def parts(self, prompt: str) -> list[Part]:
        if not self._pictures:
            return list(to_texts(prompt))
        parts: list[Part] = []
        position, shown = 0, set()
        for word in re.finditer(rf"{self._stem}(\d+)x", prompt):
            parts += [*to_texts(prompt[position : word.start()]), self._pictures[int(word[1])]]
            position = word.end()
            shown.add(word[1])
        if len(shown) < len(self._pictures):
            raise ChatError("The model's chat template leaves out a message with an image. Put it in a user message.")
        return [*parts, *to_texts(prompt[position:])]
