"""What llama-server's clients ask about a server. None of it holds a prompt, an answer or a path."""

from pathlib import PurePath
from typing import Any

from litestar import Request
from msgspec import Struct

from fitserve.api.dialects.llama_server.completion_writing import generation_settings
from fitserve.api.endpoint import plain_route
from fitserve.api.sampling import answer_limit, sampling_for
from fitserve.api.service import Service, fitserve_version, service_of
from fitserve.api.wire.common import GenerationRequest
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.messages import TemplateFacts
from fitserve.protocol.status import ModelStatus

RANDOM_SEED = 2**32 - 1  # as llama-server shows it


class GenerationDefaults(Struct):
    n_ctx: int
    params: dict[str, Any]


class TemplateCaps(Struct):
    """What works through this server, which makes up for some of what a template lacks."""

    supports_tools: bool
    supports_tool_calls: bool
    supports_parallel_tool_calls: bool
    supports_system_role: bool
    supports_string_content: bool
    supports_typed_content: bool

    @classmethod
    def of(cls, facts: TemplateFacts | None) -> "TemplateCaps":
        chats = facts is not None
        return cls(chats, chats, bool(facts and facts.parallel_calls), chats, chats, chats)


class Properties(Struct):
    default_generation_settings: GenerationDefaults
    total_slots: int
    model_alias: str
    model_path: str
    modalities: dict[str, bool]
    chat_template: str
    chat_template_caps: TemplateCaps
    tool_format: str | None
    bos_token: str
    eos_token: str
    build_info: str


class SlotState(Struct):
    id: int
    n_ctx: int
    speculative: bool
    is_processing: bool
    n_prompt_tokens: int
    n_decoded: int


class AdapterState(Struct):
    id: int
    path: str
    scale: float


@plain_route("/props", Properties)
async def properties(request: Request[Any, Any, Any]) -> Properties:
    """The context, template and sampling defaults of a model, which is loaded for this. Takes `?model=`."""
    async with service_of(request).models.lease(request.query_params.get("model")) as model:
        info, settings = model.info, _status(service_of(request), model.id).effective
        sampling = sampling_for(GenerationRequest(), info, None, None, {})
        params = generation_settings(sampling, info, answer_limit(None, "", info))
        facts = None if info.shape.embedding else await model.template_facts()
        return Properties(
            GenerationDefaults(model.context, params | {"seed": info.sampling.get("seed", RANDOM_SEED)}),
            total_slots=settings.parallel if settings else 0,
            model_alias=model.id,
            model_path=info.file_name,
            modalities={"vision": info.shape.has_projector, "audio": False},
            chat_template=info.chat_template or "",
            chat_template_caps=TemplateCaps.of(facts),
            tool_format=facts.tool_format if facts else None,
            bos_token=info.bos,
            eos_token=info.eos,
            build_info=f"fitserve {fitserve_version()}",
        )


@plain_route("/slots", list[SlotState])
async def slots(request: Request[Any, Any, Any]) -> list[SlotState]:
    """How many of a model's slots are busy. They share one context. Takes `?model=`."""
    service = service_of(request)
    status = _status(service, await service.models.id_for(request.query_params.get("model")))
    if not (settings := status.effective) or status.state not in ("ready", "recovering"):
        return []
    busy = [(True, each.prompt_tokens, each.answer_tokens) for each in status.requests if each.state != "waiting"]
    states = [*busy, *[(False, 0, 0)] * settings.parallel][: settings.parallel]
    return [SlotState(index, settings.context, settings.speculation > 0, *each) for index, each in enumerate(states)]


@plain_route("/lora-adapters", list[AdapterState])
async def adapters(request: Request[Any, Any, Any]) -> list[AdapterState]:
    """A model's LoRA adapters, with the ids that a request's `lora` takes. Takes `?model=`."""
    async with service_of(request).models.lease(request.query_params.get("model")) as model:
        return [AdapterState(i, PurePath(each.path).name, each.scale) for i, each in enumerate(model.info.adapters)]


def _status(service: Service, model_id: str) -> ModelStatus:
    statuses = {status.id: status for status in service.models.status()}
    if model_id not in statuses:
        raise UnknownModelError(model_id, list(statuses))
    return statuses[model_id]
