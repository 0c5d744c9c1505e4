"""Find out what a model's chat template can do, beside serving: a template can be slow, or crash."""

import asyncio
from contextlib import suppress

from fitserve.planning.surveyor import WorkerFacts
from fitserve.protocol.errors import ServeError
from fitserve.protocol.messages import ModelInfo, TemplateFacts
from fitserve.supervisor.record.log import ModelLog
from fitserve.worker.intake.calls import ProbeTemplate
from fitserve.worker.intake.pool import Intake, IntakeGoneError


class TemplateProbe:
    def __init__(self, model: str) -> None:
        self.facts: TemplateFacts | None = None
        self._log = ModelLog(model)
        self._probed: ModelInfo | None = None
        self._task: asyncio.Task[None] | None = None

    def start(self, worker: WorkerFacts, intake: Intake) -> None:
        """After each load. It does nothing unless the template is new."""
        info = worker.info
        if info and not info.shape.embedding and info != self._probed:
            if self._task:
                self._task.cancel()
            self.facts, self._task = None, asyncio.create_task(self._probe(info, intake))

    async def result(self) -> TemplateFacts | None:
        """Waits for a probe under way, which goes on if the caller is cancelled."""
        if self._task:
            await asyncio.wait([self._task])
        return self.facts

    async def _probe(self, info: ModelInfo, intake: Intake) -> None:
        with suppress(IntakeGoneError):  # the next load tries again
            with suppress(ServeError):
                if info.chat_template or info.tool_template:
                    self.facts = await intake.run(ProbeTemplate())
            self._probed = info
            self._log.template(info, self.facts)
