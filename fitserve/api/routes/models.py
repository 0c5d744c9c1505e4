"""Which models there are."""

from typing import Annotated, Any, Literal

from litestar import Request
from msgspec import Meta, Struct

from fitserve.api.endpoint import plain_route
from fitserve.api.service import Service, service_of
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.status import ModelStatus, StateName

LoadValue = Literal["unloaded", "loading", "loaded"]
LOAD_VALUES: dict[StateName, LoadValue] = {
    "unloaded": "unloaded",
    "loading": "loading",
    "ready": "loaded",
    "recovering": "loading",
    "failed": "unloaded",
}


class LoadStatus(Struct, omit_defaults=True):
    """The state, as llama-server's clients read it."""

    value: LoadValue
    failed: bool = False


class Model(Struct, tag_field="object", tag="model"):
    id: str
    root: Annotated[str, Meta(description="For an alias, the id that it stands for.")]
    created: int
    owned_by: str
    state: StateName
    max_model_len: Annotated[int | None, Meta(description="The context in force; null when not loaded.")]
    status: LoadStatus
    files_id: Annotated[str | None, Meta(description="Equal for the same weights and adapters on one machine.")]


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[Model]


@plain_route("/v1/models", ModelList, also=["/models"])
async def list_models(request: Request[Any, Any, Any]) -> ModelList:
    """List the models and their aliases."""
    return ModelList(await _models(service_of(request)))


@plain_route("/v1/models/{model:path}", Model)
async def retrieve_model(request: Request[Any, Any, Any]) -> Model:
    """Describe one model."""
    models, name = await _models(service_of(request)), request.path_params["model"].removeprefix("/")
    for model in models:
        if model.id == name:
            return model
    raise UnknownModelError(name, [model.id for model in models])


async def _models(service: Service) -> list[Model]:
    await service.models.look_for_models()
    files_ids = await service.models.files_ids()
    offered = set(service.models.ids)  # one whose file is gone keeps a status while it finishes its answers
    statuses = {status.id: status for status in service.models.status() if status.id in offered}
    names = {name: name for name in statuses} | dict(service.models.aliases())
    return [_describe(name, statuses[root], service.started, files_ids.get(root)) for name, root in names.items()]


def _describe(name: str, status: ModelStatus, created: int, files_id: str | None) -> Model:
    loaded = status.effective if status.state in ("ready", "recovering") else None
    load = LoadStatus(LOAD_VALUES[status.state], failed=status.state == "failed")
    context = loaded.context if loaded else None
    return Model(name, status.id, created, "fitserve", status.state, context, load, files_id)
