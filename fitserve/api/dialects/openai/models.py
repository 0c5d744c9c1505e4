"""/v1/models, with the fields that vLLM and llama-server add."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.api.dialects.common import settings_in_force
from fitserve.api.http.routes import get_route
from fitserve.api.state import HttpRequest, ServerState, server_of
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.status import ModelStatus, StateName

LoadValue = Literal["unloaded", "loading", "loaded"]
LOAD_VALUES: dict[StateName, LoadValue] = {
    "unloaded": "unloaded",
    "loading": "loading",
    "ready": "loaded",
    "refitting": "loading",
    "recovering": "loading",
    "unloading": "loaded",  # it holds its memory until its answers have ended
    "failed": "unloaded",
}


class LoadStatus(Struct, omit_defaults=True):
    """The state, as llama-server's clients read it."""

    value: LoadValue
    failed: bool = False


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    root: Annotated[str, Meta(description="For an alias or a preset, the id of its model.")]
    created: int
    owned_by: str
    state: StateName
    max_model_len: Annotated[
        int | None, Meta(description="The context that is promised, allocated or not; null when not loaded.")
    ]
    status: LoadStatus
    files_id: Annotated[str | None, Meta(description="Equal for the same weights and adapters on one machine.")]


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


@get_route("/v1/models", ModelList, also=["/models"])
async def list_models(request: HttpRequest) -> ModelList:
    """List the models, their presets and their aliases."""
    return ModelList(await model_cards(server_of(request)))


@get_route("/v1/models/{model:path}", ModelCard)
async def retrieve_model(request: HttpRequest) -> ModelCard:
    """Describe the model that a name leads to."""
    server = server_of(request)
    name = request.path_params["model"].removeprefix("/")
    cards = {card.id: card for card in await model_cards(server)}
    listed_name = name if name in cards else await server.models.listed_name(name)
    if listed_name not in cards:
        raise UnknownModelError(name, list(cards))
    return cards[listed_name]


async def model_cards(server: ServerState) -> list[ModelCard]:
    await server.models.look_for_models()
    files_ids = await server.models.files_ids()
    offered = set(server.models.ids)  # one whose file is gone keeps a status while it finishes its answers
    statuses = {status.id: status for status in server.models.status() if status.id in offered}
    id_of_name = {model_id: model_id for model_id in statuses} | dict(server.models.aliases())
    return [
        _model_card(name, statuses[model_id], server.started, files_ids.get(model_id))
        for name, model_id in id_of_name.items()
    ]


def promised_context(status: ModelStatus) -> int | None:
    return status.reachable_context if settings_in_force(status) else None


def _model_card(name: str, status: ModelStatus, created: int, files_id: str | None) -> ModelCard:
    return ModelCard(
        id=name,
        root=status.id,
        created=created,
        owned_by="fitserve",
        state=status.state,
        max_model_len=promised_context(status),
        status=LoadStatus(LOAD_VALUES[status.state], failed=status.state == "failed"),
        files_id=files_id,
    )
