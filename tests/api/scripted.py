"""Models that say exactly what a test tells them to, behind the real app on a real socket."""

import asyncio
import math
import re
import socket
import struct
import threading
from array import array
from collections.abc import Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from msgspec.structs import replace

from fitserve.api.app import create_app
from fitserve.api.state import ApiOptions
from fitserve.chat import ChatTemplate, answer_grammar
from fitserve.config import parsers
from fitserve.fit.budget import Limits, traffic_bounds
from fitserve.fit.memory import ModelShape
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import GiB
from fitserve.planning.spec import ModelSpec
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.messages import ModelInfo
from fitserve.protocol.preset import Preset
from fitserve.protocol.status import DeviceStatus, ModelStatus, PodLoad
from fitserve.protocol.tokens import Clip, Media, Prompt, Token
from fitserve.supervisor.interface import Description
from fitserve.worker.intake.calls import PreparedPrompts

# ChatML with reasoning and Hermes-style tool calls.
TEMPLATE = """\
{% if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools>
Reply <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if reasoning_effort %}[effort {{ reasoning_effort }}]{% endif %}{% if mood %}[mood {{ mood }}]{% endif %}
{%- endif %}"""
CONTEXT = 4096
FOREVER = object()  # a step that never comes


def model_info(**shape) -> ModelInfo:
    return ModelInfo(
        architecture="scripted",
        shape=ModelShape(blocks=2, trained_context=CONTEXT, **shape),
        vocab_size=256,
        chat_template=TEMPLATE,
        eos="<|im_end|>",
        control_tokens={"<|im_start|>": 1, "<|im_end|>": 2},
        sampling={"temperature": 0.25, "top_k": 7.0},
        embedding_size=2,
    )


def model_status(name: str, **changes) -> ModelStatus:
    settings = Settings(context=CONTEXT)
    fields = dict.fromkeys(("changes", "attempts", "regressions", "devices", "requests", "fallbacks"), ())
    fields |= dict.fromkeys(("requests_running", "requests_waiting", "worker_restarts", "replays", "evictions"), 0)
    fields |= {"state": "ready", "error": None, "engine": "scripted", "degraded": False, "pages_from_disk": False}
    fields |= {"requested": settings, "effective": settings, "kv_cache_usage": 0.0, "last_fallback": None}
    fields |= {"load_attempts": {"loaded": 1}, "load_seconds": (1.5,), "refits": {}}
    fields |= dict.fromkeys(("stalled", "embedding", "sees_pictures"), False)
    fields |= dict.fromkeys(("tool_format", "trained_context", "predicted_speed", "measured_speed"))
    fields |= {"reachable_context": CONTEXT, "refit_pauses": (), "recomputed_tokens": 0}
    fields |= {"warnings": (), "happenings": (), "drafted_tokens": {}, "accepted_tokens": {}}
    return ModelStatus(id=name, **fields | changes)


def device_status(**fields) -> DeviceStatus:
    return DeviceStatus(**{"unusable": 0, "traffic": 0, "reading_age": 0} | fields)


def in_pieces(text: str) -> list[str]:
    return re.findall(r"(?s).{1,3}", text)


class ScriptedAnswer:
    """Each step is one read: a piece or a list of them, an error to raise, or an event to wait for."""

    cached_tokens = 0
    queue_seconds = 0.0
    timeline = ()

    def __init__(self, steps, prompt, sampling, max_tokens):
        self.prompt, self.sampling, self.max_tokens = prompt, sampling, max_tokens
        self.finish = None
        self.closed = threading.Event()
        self._steps = list(steps)
        self._count = 0

    async def read(self):
        if not self._steps or self._count == self.max_tokens:
            self.finish = "length" if self._steps else "stop"
            return []
        step = self._steps.pop(0)
        if step is FOREVER:
            await asyncio.Future()
        if isinstance(step, Exception):
            raise step
        pieces = step if isinstance(step, list) else [step]
        self._count += len(pieces)
        return [Token(3, piece if isinstance(piece, bytes) else piece.encode(), logprob=-0.5) for piece in pieces]

    def close(self):
        self.closed.set()


class ScriptedModel:
    """A token is a byte."""

    context = CONTEXT
    degraded = False
    most_in_worker = 8

    def __init__(self, name, models, info):
        self.id, self.info, self._models = name, info, models
        self.name = name
        self._template = ChatTemplate(info)

    @property
    def preset(self):
        return self._models.presets.get(self.id, Preset())

    async def render(self, conversation, *, most_tokens=None):
        turn = self._template.prepare(conversation)
        return PreparedPrompts(
            [await self.tokenize(turn.parts, add_special=True)], turn.grammar, turn.reply, turn.relaxed
        )

    async def write_grammar(self, source, *, strict):
        return answer_grammar(source, strict=strict)

    async def template_facts(self):
        return self._template.facts()

    async def tokenize(self, parts, *, add_special, most_tokens=None):
        media = [part for part in parts if isinstance(part, Media)]
        text = "".join(part.text for part in parts if not isinstance(part, Media))
        return Prompt(array("i", list(text.encode())), media)

    async def cut_recording(self, recording):
        return [Clip(window, is_decoded=True) for window in recording.data.split(b"|")]

    async def detokenize(self, ids):
        return [bytes([token]) for token in ids]

    async def check_grammar(self, grammar):
        assert grammar

    async def start(self, request_id, choices, max_tokens, key=""):
        answers = [ScriptedAnswer(self._models.steps, prompt, sampling, max_tokens) for prompt, sampling in choices]
        self._models.answers += answers
        self._models.started.set()
        return answers

    async def embed(self, inputs):
        return [struct.pack("<2f", len(prompt.ids), 0.5) for prompt in inputs]


class ScriptedModels:
    traffic_bounds = traffic_bounds(64 * GiB)

    def __init__(self):
        infos = {
            "talker": model_info(),
            "org/seer": model_info(has_projector=True),
            "sizer": model_info(embedding=True),
        }
        self._configured = {name: ScriptedModel(name, self, info) for name, info in infos.items()}
        self.reset()

    def reset(self):
        self._models = dict(self._configured)
        self.ready = True
        self.phase = "serving"
        self.limits = Limits()
        self.folder = []  # the ids that the next look finds there
        self.actions = []  # those that were done, as ("load", ID) or ("limits", CHANGES)
        self.action_asked = threading.Event()
        self.before_action = None  # an error to raise, or a `threading.Event` to wait for
        self.steps = ["Hello"]
        self.before_lease = None  # an error to raise, or FOREVER
        self.answers = []
        self.presets = {}
        self.statuses = [model_status(name) for name in self._models]
        self.started, self.lease_asked, self.lease_ended = threading.Event(), threading.Event(), threading.Event()

    def use_template(self, template):
        self._models["talker"] = ScriptedModel("talker", self, replace(model_info(), chat_template=template))

    def info_of(self, name):
        return self._models[name].info

    @property
    def prompt_text(self):
        return bytes(self.answers[-1].prompt.ids.tolist()).decode()

    @asynccontextmanager
    async def lease(self, name, request_id="", task="text"):
        ended = self.lease_ended
        self.lease_asked.set()
        try:
            if self.before_lease is FOREVER:
                await asyncio.Future()
            if self.before_lease:
                raise self.before_lease
            if name in self.folder:
                await self.look_for_models()
            yield self._models[self._id_of(name)]
        finally:
            ended.set()

    async def id_for(self, name):
        await self.look_for_models()
        return self._id_of(name)

    async def files_ids(self):
        return {}

    async def listed_name(self, name):
        return self._id_of(name)

    async def describe(self, name, *, read_files=True):
        model_id = name if name in self.ids else await self.id_for(name)
        return Description(ModelSpec(id=model_id, locate=None), model_id, None, math.inf)

    def keep_loaded(self, model_id, seconds, *, by_operator):
        self.actions.append(("keep", model_id, seconds))
        return True

    def aliases(self):
        return {"chatty": "talker"}

    def status(self):
        return self.statuses

    async def refresh_status(self, *, idle_cards):
        pass

    def attempts_of(self, model_id):
        return ()

    def pod_load(self):
        return PodLoad(requests_waiting=3, requests_running=2, kv_cache_usage_ratio=0.25, degraded=True)

    @property
    def ids(self):
        return list(dict.fromkeys([*self._models, *(status.id for status in self.statuses)]))

    async def look_for_models(self):
        gone = self._models.keys() - self._configured.keys() - set(self.folder)
        self.statuses = [status for status in self.statuses if status.id not in gone]
        self.statuses += [model_status(name, state="unloaded") for name in self.folder if name not in self._models]
        self._models = self._configured | {name: ScriptedModel(name, self, model_info()) for name in self.folder}

    async def load(self, name):
        return await self._move("load", self._id_of(name), "ready")

    async def unload(self, name):
        return await self._move("unload", self._id_of(name), "unloaded")

    async def forget(self, name):
        ids = self.ids if name is None else [self._id_of(name)]
        await self._act("forget", ids)
        return ids

    async def change_limits(self, changes):
        await self._act("limits", dict(changes))
        self.limits = replace(self.limits, **changes)

    async def _move(self, action, model_id, state):
        await self._act(action, model_id)
        self.statuses = [replace(status, state=state) if status.id == model_id else status for status in self.statuses]
        return model_id

    async def _act(self, *action):
        self.action_asked.set()
        if isinstance(self.before_action, Exception):
            raise self.before_action
        if self.before_action:
            await asyncio.to_thread(self.before_action.wait, 30)
        self.actions.append(action)

    def _id_of(self, name):
        name = self.aliases().get(name, name)
        if name not in self._models:
            raise UnknownModelError(name or "", self.ids)
        return name


@contextmanager
def serving(models: ScriptedModels, **options) -> Iterator[str]:
    if options.get("api_keys"):
        options["api_keys"] = parsers.api_keys(list(options["api_keys"]))
    config = uvicorn.Config(create_app(models, ApiOptions(**options)), lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(10)
