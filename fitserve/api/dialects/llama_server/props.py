"""/props, /slots and /lora-adapters, which describe a model. None of them shows a prompt, an answer or a path."""

from pathlib import PurePath
from typing import Any

from msgspec import Struct

from fitserve.api.dialects.common import settings_in_force
from fitserve.api.dialects.llama_server.completion import generation_settings
from fitserve.api.http.routes import get_route
from fitserve.api.params import GenerationParams, configured_max_tokens, resolve_sampling
from fitserve.api.state import HttpRequest, fitserve_version, server_of
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.messages import TemplateFacts
from fitserve.protocol.status import ModelStatus
from fitserve.supervisor.interface import Models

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
        can_chat = facts is not None
        return cls(
            supports_tools=can_chat,
            supports_tool_calls=can_chat,
            supports_parallel_tool_calls=bool(facts and facts.parallel_calls),
            supports_system_role=can_chat,
            supports_string_content=can_chat,
            supports_typed_content=can_chat,
        )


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


@get_route("/props", Properties)
async def properties(request: HttpRequest) -> Properties:
    """The context, template and sampling defaults of a model, which is loaded for this. Takes `?model=`."""
    models = server_of(request).models
    async with models.lease(request.query_params.get("model")) as model:
        info = model.info
        settings = _status_of(models, model.id).effective
        defaults = generation_settings(resolve_sampling(GenerationParams(), info), info, configured_max_tokens(info))
        defaults["seed"] = info.sampling.get("seed", RANDOM_SEED)
        facts = None if info.shape.embedding else await model.template_facts()
        return Properties(
            default_generation_settings=GenerationDefaults(model.context, defaults),
            total_slots=settings.parallel if settings else 0,
            model_alias=model.name,
            model_path=info.file_name,
            modalities={"vision": info.shape.sees_pictures, "audio": info.shape.hears_audio},
            chat_template=info.chat_template or "",
            chat_template_caps=TemplateCaps.of(facts),
            tool_format=facts.tool_format if facts else None,
            bos_token=info.bos,
            eos_token=info.eos,
            build_info=f"fitserve {fitserve_version()}",
        )


@get_route("/slots", list[SlotState])
async def slots(request: HttpRequest) -> list[SlotState]:
    """How many of a model's slots are busy. They share one context. Takes `?model=`."""
    models = server_of(request).models
    status = _status_of(models, await models.id_for(request.query_params.get("model")))
    settings = settings_in_force(status)
    if not settings:
        return []
    running = [answer for answer in status.requests if answer.state != "waiting"]
    states = []
    for index in range(settings.parallel):
        answer = running[index] if index < len(running) else None
        state = SlotState(
            id=index,
            n_ctx=status.reachable_context or settings.context,
            speculative=settings.speculation > 0,
            is_processing=answer is not None,
            n_prompt_tokens=answer.prompt_tokens if answer else 0,
            n_decoded=answer.answer_tokens if answer else 0,
        )
        states.append(state)
    return states


@get_route("/lora-adapters", list[AdapterState])
async def adapters(request: HttpRequest) -> list[AdapterState]:
    """A model's LoRA adapters, with the ids that a request's `lora` takes. Takes `?model=`."""
    async with server_of(request).models.lease(request.query_params.get("model")) as model:
        return [
            AdapterState(index, PurePath(adapter.path).name, adapter.scale)
            for index, adapter in enumerate(model.info.adapters)
        ]


def _status_of(models: Models, model_id: str) -> ModelStatus:
    statuses = {status.id: status for status in models.status()}
    if model_id not in statuses:
        raise UnknownModelError(model_id, list(statuses))
    return statuses[model_id]
