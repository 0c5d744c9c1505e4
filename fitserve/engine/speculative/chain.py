"""Heads that draft a token in each pass, from the token before it and the hidden state before that: MTP and EAGLE3."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from fitserve.engine.binding.context import Context, Floats, Span
from fitserve.engine.speculative.draft_model import DraftRequest
from fitserve.engine.speculative.head import Backlog, Head


class ChainHead(Head):
    """Feeds each draft token back into the head, with the head's own hidden state."""

    def __init__(self, context: Context, model: Context) -> None:
        super().__init__(context, model)
        context.keep_hidden(of_outputs_only=True)

    def _draft(self, requests: Sequence[DraftRequest], length: int) -> list[list[int]] | None:
        spans, hidden = self._first_pass(requests)
        drafts: list[list[int]] = [[] for _ in requests]
        for drafted in range(1, length + 1):
            if not self._decode(spans, hidden):
                return None
            last_rows = [end - 1 for end in accumulate(len(span.tokens) for span in spans)]
            spans = []
            for request, draft, row in zip(requests, drafts, last_rows, strict=True):
                draft.append(int(self.context.logits(row).argmax()))
                spans.append(Span(request.slot, self._draft_position(request, drafted), draft[-1:], 1))
            hidden = np.concatenate([self.context.hidden(row, 1) for row in last_rows])
        return drafts

    def _first_pass(self, requests: Sequence[DraftRequest]) -> tuple[list[Span], Floats]:
        """Make the batch with each sequence's last token. Short backlogs share it, and long ones go before it."""
        slots = [request.slot for request in requests]
        if sum(len(self._backlogs[slot].tokens) + 1 for slot in slots) > self.context.settings.outputs:
            self._catch_up(slots)

        spans = []
        states = []
        for request in requests:
            self._truncate(request.slot)
            behind, its_states = self._inputs(request.slot)
            backlog = self._backlogs[request.slot]
            backlog.mark_caught_up()
            tokens = [*behind.tokens, request.tokens[-1]]
            # All tokens are outputs, or some heads would return the wrong row.
            spans.append(Span(request.slot, behind.position, tokens, outputs=len(tokens)))
            states += [*its_states, self._state_before(backlog)]
        return spans, self._hidden_from(states)

    def _inputs(self, slot: int) -> tuple[Span, list[Floats]]:
        backlog = self._backlogs[slot]
        states = [self._state_before(backlog), *backlog.states][:-1]
        return Span(slot, backlog.start, backlog.tokens.copy(), outputs=0), states

    def _write(self, spans: Sequence[Span], states: list[Floats]) -> None:
        self._decode(spans, self._hidden_from(states))

    def _state_before(self, backlog: Backlog) -> Floats:
        return np.zeros(self._state_size, np.float32) if backlog.state_before is None else backlog.state_before

    @property
    def _state_size(self) -> int:
        return self._model.hidden_size

    def _hidden_from(self, states: list[Floats]) -> Floats:
        """Turn the model's states into the hidden states that the head takes."""
        return np.stack(states)

    def _draft_position(self, request: DraftRequest, drafted: int) -> int:
        return request.position + drafted


class MtpDrafter(ChainHead):
    """A multi-token prediction (MTP) head, which reads the model's last hidden state."""

    name = "mtp"

    def __init__(self, context: Context, model: Context) -> None:
        super().__init__(context, model)
        self._shares_cache = context.shares_cache  # it then reads the model's, and writes nothing to it
        self.prefill_prompts(wanted=True)

    def prefill_prompts(self, *, wanted: bool) -> None:
        self._prefills = wanted and not self._shares_cache
        self._model.keep_hidden(of_outputs_only=not self._prefills)

    def _model_states(self, first_row: int, count: int) -> Floats:
        return self._model.hidden(first_row, count)

    def _add_to_backlog(self, backlog: Backlog, span: Span, row: int, kept: int) -> None:
        has_every_state = self._prefills or span.outputs == len(span.tokens)
        if has_every_state and not self._shares_cache:
            super()._add_to_backlog(backlog, span, row, kept)
            return
        backlog.restart_at(span.position + kept)
        if span.outputs:
            backlog.state_before = self._model_states(row + kept - 1, 1)[0]

    def _draft_position(self, request: DraftRequest, drafted: int) -> int:
        return request.position if self._shares_cache else request.position + drafted

    def _truncate(self, slot: int) -> None:
        if not self._shares_cache:
            super()._truncate(slot)

    def _forget(self, slot: int) -> None:
        if not self._shares_cache:
            super()._forget(slot)


class Eagle3Drafter(ChainHead):
    """An EAGLE3 draft, whose encoder fuses the inputs of three of the model's layers into one hidden state.

    Its positions are one higher than in training, which RoPE does not notice.
    """

    name = "eagle3"

    def __init__(self, context: Context, model: Context, layers: Sequence[int]) -> None:
        super().__init__(context, model)
        self._layers = layers
        self._past_the_last = model.file.header.blocks - model.file.header.head_blocks  # means the last one's output
        model.keep_layer_inputs(layer for layer in layers if layer != self._past_the_last)
        if self._past_the_last in layers:
            model.keep_hidden(of_outputs_only=False)

    def _model_states(self, first_row: int, count: int) -> Floats:
        model = self._model
        parts = [
            model.hidden(first_row, count)
            if layer == self._past_the_last
            else model.layer_input(layer, first_row, count)
            for layer in self._layers
        ]
        return np.hstack(parts)

    def _inputs(self, slot: int) -> tuple[Span, list[Floats]]:
        """Leave out a first token that has no state before it, as training did."""
        span, states = super()._inputs(slot)
        if states and self._backlogs[slot].state_before is None and self.context.last_position(slot) < 0:
            return Span(slot, span.position + 1, span.tokens[1:], outputs=0), states[1:]
        return span, states

    @property
    def _state_size(self) -> int:
        return len(self._layers) * self._model.file.header.width

    def _hidden_from(self, states: list[Floats]) -> Floats:
        return self.context.encode(np.stack(states))
