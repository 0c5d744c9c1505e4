"""From a conversation to a prompt, a grammar and a parser for the answer."""

from collections.abc import Callable

from msgspec import Struct

from fitserve.chat.conversation import Conversation
from fitserve.chat.grammar import json_grammar
from fitserve.chat.markers import Markers
from fitserve.chat.reader import Reading
from fitserve.chat.reply import Reply, ReplyParser
from fitserve.chat.sandbox import SandboxedTemplate
from fitserve.chat.traced import own, to_texts
from fitserve.messages import ModelInfo, Part

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)


class Turn(Struct, frozen=True):
    parts: list[Part]
    grammar: str | None
    parser: Callable[[], ReplyParser]


class ChatTemplate:
    def __init__(self, info: ModelInfo) -> None:
        self._template = SandboxedTemplate(info.chat_template or CHATML)
        self._variables = {"bos_token": own(info.bos), "eos_token": own(info.eos), "add_generation_prompt": True}
        self._control_tokens = Markers(info.control_tokens)

    def prepare(self, conversation: Conversation) -> Turn:
        messages = []
        for message in conversation.messages:
            parts = message.content if isinstance(message.content, list) else [message.content]
            messages.append({"role": message.role, "content": "\n".join(p for p in parts if isinstance(p, str))})
        prompt = self._template.render({**conversation.template_kwargs, **self._variables, "messages": messages})
        grammar = None if conversation.schema is None else json_grammar(conversation.schema)
        return Turn(list(to_texts(prompt)), grammar, self._parser)

    def _parser(self) -> ReplyParser:
        reply = Reply({}, self._control_tokens)

        def read() -> Reading[None]:
            yield from reply.until(reply.content.write)

        return ReplyParser(reply, read())
