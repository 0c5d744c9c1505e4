"""Writes llama-server's completion, whole or in pieces."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import asdict, replace

from fitserve.api.dialects.llama_server.completion_wire import NativeCompletion, NativeRequest, Probability
from fitserve.api.generation import Choice, Order, Transcript
from fitserve.api.wire.common import finite_logprob, piece_text
from fitserve.api.wire.timings import PromptProgress
from fitserve.chat import Content, Delta
from fitserve.protocol.messages import ModelInfo
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Alternative, Token
from fitserve.supervisor.interface import Model

ANY_SLOT = -1
NOT_SHOWN = ("logprobs", "grammar", "cache_scope", "reasoning")  # by the start of their names


class NativeWriter:
    def __init__(
        self, request: NativeRequest, order: Order, model: Model, prompts: Sequence[str], *, only_reads: bool
    ) -> None:
        """With `only_reads`, the one token that reading a prompt yields is left out."""
        self._request, self._order, self._prompts, self._only_reads = request, order, prompts, only_reads
        self._model_id, self._context = model.id, model.context
        self._settings = generation_settings(order.sampling, model.info, 0 if only_reads else order.max_tokens)
        self._settings |= {"stop": order.stops, "stream": bool(request.stream), "grammar": request.grammar or ""}
        self._with_new_line: set[int] = set()

    def whole(self, choice: Choice, said: Transcript) -> object:
        piece = self._piece(choice, said.deltas, said.tokens)
        return self._ended(choice, piece if self._request.return_tokens else replace(piece, tokens=[]))

    def pieces(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> Iterator[object]:
        """Clients count events as tokens, so those that came together go apart again, where their text allows."""
        piece = self._piece(choice, deltas, tokens)
        texts = [each.piece.decode(errors="ignore") for each in tokens]
        if len(piece.tokens) > 1 and "".join(texts) == piece.content:
            for count, (text, token) in enumerate(
                zip(texts, tokens, strict=True), choice.token_count - len(tokens) + 1
            ):
                yield replace(self._piece(choice, [Content(text)], [token]), tokens_predicted=count)
        elif piece.content or piece.tokens:
            yield replace(piece, timings=choice.timings()) if self._request.timings_per_token else piece
        if choice.finish:
            yield self._ended(choice, replace(self._piece(choice, [], []), completion_probabilities=UNSET))

    def progress(self, choice: Choice, reached: PromptProgress) -> NativeCompletion:
        return replace(self._piece(choice, [], []), prompt_progress=reached)

    def _piece(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> NativeCompletion:
        if self._only_reads:
            deltas, tokens = [], []
        if "\n" in (text := "".join(delta.text for delta in deltas if isinstance(delta, Content))):
            self._with_new_line.add(choice.index)
        return NativeCompletion(
            index=choice.index,
            content=text,
            tokens=[token.id for token in tokens],
            stop=False,
            id_slot=ANY_SLOT,
            tokens_predicted=0 if self._only_reads else choice.token_count,
            tokens_evaluated=choice.prompt_length,
            completion_probabilities=list(map(self._probability, tokens)) if self._request.n_probs else UNSET,
        )

    def _ended(self, choice: Choice, piece: NativeCompletion) -> object:
        whole = replace(
            piece,
            stop=True,
            timings=choice.timings(),
            model=self._model_id,
            prompt=self._prompts[choice.index // self._order.n],
            generation_settings=self._settings | {"seed": self._order.sampling.seed + choice.index % self._order.n},
            has_new_line=choice.index in self._with_new_line,
            truncated=choice.finish == "length" and choice.token_count != self._order.max_tokens,
            stop_type="word" if choice.stop_string else "limit" if choice.finish == "length" else "eos",
            stopping_word=choice.stop_string or "",
            tokens_cached=choice.answer.cached_tokens,
        )
        return _only(whole, self._request.response_fields) if self._request.response_fields else whole

    def _probability(self, token: Token | Alternative) -> Probability:
        one = Probability(id=token.id, token=piece_text(token), bytes=list(token.piece))
        others = list(map(self._probability, token.alternatives)) if isinstance(token, Token) else UNSET
        if self._request.post_sampling_probs:
            return replace(one, prob=min(1.0, math.exp(finite_logprob(token))), top_probs=others)
        return replace(one, logprob=finite_logprob(token), top_logprobs=others)


def generation_settings(sampling: Sampling, info: ModelInfo, max_tokens: int | None) -> dict[str, Any]:
    biases = sampling.logit_bias | dict.fromkeys(info.end_ids if sampling.ignore_eos else (), -100)
    scales = [each.scale for each in info.adapters] if sampling.lora is None else sampling.lora
    return {name: value for name, value in asdict(sampling).items() if not name.startswith(NOT_SHOWN)} | {
        "n_predict": -1 if max_tokens is None else max_tokens,
        "n_probs": sampling.logprobs or 0,
        "logit_bias": [{"token": token, "bias": None if bias <= -100 else bias} for token, bias in biases.items()],
        "lora": [{"id": index, "scale": scale} for index, scale in enumerate(scales)],
    }


def _only(whole: NativeCompletion, paths: Sequence[str]) -> dict[str, object]:
    fields, chosen = msgspec.to_builtins(whole), dict[str, object]()
    for path in paths:
        value = fields
        for step in path.split("/"):
            value = value.get(step, UNSET) if isinstance(value, dict) else UNSET
        chosen |= {} if value is UNSET else {path: value}
    return chosen
