"""Translate llama-server's flags and variables into our options. Flags that both spell alike are not in the table."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fitserve.config import parsers
from fitserve.config.options import OPTIONS, Kind
from fitserve.config.parsers import ConfigError


class Flag(NamedTuple):
    names: str  # separated by spaces; a word in capitals is its variable, after LLAMA_ARG_
    takes_value: bool
    # The option that it sets, or nothing if it has no effect here. A name after + is only a part of an option, which
    # `_combine_parts` puts together with other parts.
    option: str = ""
    value: str = "{}"  # in which {} stands for the one that was given
    by_value: Mapping[str, tuple[str, str]] = {}  # the option and value for each value that can be honoured
    advice: str = ""  # for what cannot be honoured


def valued(names: str, option: str = "", value: str = "{}") -> Flag:
    return Flag(names, True, option, value)


def switch(names: str, option: str = "", value: str = "true") -> Flag:
    return Flag(names, False, option, value)


def only(names: str, advice: str, by_value: Mapping[str, tuple[str, str]]) -> Flag:
    return Flag(names, True, by_value=by_value, advice=advice)


def refused(names: str, advice: str) -> Flag:
    return Flag(names, False, advice=advice)


NOTHING = ("", "")
NO_THINKING, THINKING = ("+thinking", "false"), ("+thinking", "true")
NGRAM_KINDS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
IN_THE_REQUEST = "send it with each request"
ROPE_VARIABLES = (
    "ROPE_FREQ_BASE ROPE_FREQ_SCALE YARN_ORIG_CTX YARN_EXT_FACTOR YARN_ATTN_FACTOR YARN_BETA_SLOW YARN_BETA_FAST"
)
# Without these, keys would cross the network in the clear, or the model would compute something else.
VITAL_VARIABLES = ("SSL_KEY_FILE", *ROPE_VARIABLES.split())

FLAGS = (
    # The model
    valued("MODEL", "model"),
    valued("-hf -hfr --hf-repo HF_REPO", "+repository"),
    valued("-hff --hf-file HF_FILE", "+file"),
    valued("-mu --model-url MODEL_URL", "model"),
    valued("-hft --hf-token", "+HF_TOKEN"),
    switch("--offline OFFLINE", "+HF_HUB_OFFLINE", "1"),
    valued("-a --alias ALIAS", "+aliases"),
    valued("-mm --mmproj MMPROJ", "projector"),
    switch("--no-mmproj --no-mmproj-auto", "projector", "none"),
    switch("--no-mmproj-offload", "projector_on_gpu", "false"),
    valued("-md --model-draft --spec-draft-model SPEC_DRAFT_MODEL", "draft"),
    valued("-hfd -hfrd --hf-repo-draft --spec-draft-hf SPEC_DRAFT_HF_REPO", "draft"),
    valued("--lora-scaled", "lora"),
    switch("--lora-init-without-apply", "+unapplied"),
    valued("POOLING", "pooling"),
    switch("--rerank --reranking RERANKING", "pooling", "rank"),
    valued("CHAT_TEMPLATE", "chat_template"),
    valued("CHAT_TEMPLATE_FILE", "chat_template_file"),
    valued("CHAT_TEMPLATE_KWARGS", "chat_template_kwargs"),
    valued("PREFILL_ASSISTANT", "prefill_assistant"),
    only("-rea --reasoning REASONING", "use on, off or auto", {"on": THINKING, "off": NO_THINKING, "auto": NOTHING}),
    valued("THINK_BUDGET", "reasoning_budget"),
    valued("--reasoning-effort REASONING_EFFORT", "+effort"),
    only(
        "--reasoning-format THINK",
        "reasoning always comes apart, as reasoning_content; leave it out",
        dict.fromkeys(("auto", "deepseek"), NOTHING),
    ),
    # Memory
    valued("--ctx-size CTX_SIZE", "context"),
    valued("--batch-size BATCH", "batch"),
    valued("--ubatch-size UBATCH", "ubatch"),
    valued("--n-gpu-layers N_GPU_LAYERS", "gpu_layers"),
    valued("N_PARALLEL", "parallel"),
    valued("THREADS", "threads"),
    valued("FLASH_ATTN", "flash_attn"),
    valued("-ctk --cache-type-k CACHE_TYPE_K", "+k"),
    valued("-ctv --cache-type-v CACHE_TYPE_V", "+v"),
    switch("-cmoe --cpu-moe CPU_MOE", "cpu_moe_layers", "1024"),
    valued("-ncmoe --n-cpu-moe N_CPU_MOE", "cpu_moe_layers"),
    valued("-ncffn --n-cpu-ffn N_CPU_FFN", "cpu_ffn_layers"),
    valued("-ot OVERRIDE_TENSOR", "override_tensor"),
    valued("--moe-cache-mib MOE_CACHE_MIB", "moe_cache", "{}MiB"),
    valued("-ts TENSOR_SPLIT", "tensor_split"),
    valued("-dev --device DEVICE", "+devices"),
    only("-sm --split-mode SPLIT_MODE", "use layer or none", {"layer": NOTHING, "none": ("+one_gpu", "true")}),
    valued("-mg --main-gpu MAIN_GPU", "+main_gpu"),
    valued("-lm LOAD_MODE", "load_mode"),
    switch("--mlock MLOCK", "load_mode", "mlock"),
    switch("--no-mmap NO_MMAP", "load_mode", "none"),
    switch("-dio --direct-io", "load_mode", "direct-io"),
    switch("-nr", "repack", "false"),
    switch("NO_HOST", "no_host"),
    switch("SWA_FULL", "swa_full"),
    valued("-cram --cache-ram CACHE_RAM", "+cache_ram"),
    valued("-fitt --fit-target FIT_TARGET", "+fit_target"),
    valued("-fitc --fit-ctx FIT_CTX", "soft_min_context"),
    valued("ROPE_SCALING_TYPE", "rope_scaling"),
    valued("ROPE_SCALE", "rope_scale"),
    valued("RPC", "rpc"),
    valued("--spec-draft-n-max --draft-max --draft-n SPEC_DRAFT_N_MAX DRAFT_MAX", "speculation"),
    only(
        "--spec-type SPEC_TYPE",
        "use none, draft-simple, draft-mtp or an ngram kind",
        {"none": ("speculation", "0"), "draft-mtp": ("mtp", "true")}
        | dict.fromkeys(("draft-simple", *NGRAM_KINDS), ("mtp", "false")),
    ),
    # Sampling
    valued("--temp TEMPERATURE", "temperature"),
    valued("TOP_K", "top_k"),
    valued("TOP_P", "top_p"),
    valued("MIN_P", "min_p"),
    valued("REPEAT_PENALTY", "repeat_penalty"),
    valued("PRESENCE_PENALTY", "presence_penalty"),
    valued("FREQUENCY_PENALTY", "frequency_penalty"),
    valued("--typical", "typical_p"),
    valued("--top-nsigma", "top_n_sigma"),
    valued("--dynatemp-exp", "dynatemp_exponent"),
    valued("--mirostat-lr", "mirostat_eta"),
    valued("--mirostat-ent", "mirostat_tau"),
    valued("-s", "seed"),
    valued("-n --predict --n-predict N_PREDICT", "max_tokens"),
    # The server
    valued("HOST", "host"),
    valued("PORT", "port"),
    valued("LLAMA_API_KEY", "api_key"),
    valued("API_KEY_FILE", "api_key_file"),
    valued("CORS_ORIGINS", "cors_origins"),
    valued("MODELS_DIR", "models_dir"),
    valued("--sleep-idle-seconds", "+idle"),
    switch("--log-verbose", "verbose"),
    switch("--log-jsonl LOG_JSONL", "log_format", "json"),
    # Always so here, or chosen by fitserve
    switch("--jinja --no-jinja --embedding --embeddings --metrics --slots --no-slots --warmup --no-warmup --mmap"),
    switch("-cb --cont-batching -nocb --no-cont-batching -kvu --kv-unified -no-kvu --no-kv-unified -kvo --kv-offload"),
    switch("--no-context-shift --cache-prompt --cache-idle-slots --no-cache-idle-slots --mmproj-auto --mmproj-offload"),
    switch("--ui --webui --no-ui --no-webui --perf --no-perf -e --escape --no-escape -bs --backend-sampling"),
    switch("--log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --spec-default"),
    switch("--models-autoload --check-tensors --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent"),
    valued("-fit --fit -tb --threads-batch --threads-http -to --timeout --sse-ping-interval --keep --cache-reuse"),
    valued("-sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step"),
    valued("-lv --verbosity --log-verbosity --log-colors --tags --prio --prio-batch --poll --poll-batch -dt"),
    valued("--defrag-thold --models-max -lzm --lazy-mode -td --threads-draft -tbd --threads-batch-draft"),
    valued("-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft --spec-draft-device"),
    valued("-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v -cd"),
    valued("--spec-draft-n-min --draft-min --draft-n-min --spec-draft-p-min --draft-p-min --spec-draft-p-split"),
    valued("--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-simple-size-n"),
    valued("--spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --ctx-size-draft"),
    # Refused
    refused("-nkvo --no-kv-offload", "the cache goes where its layers do; lower -ngl, or use -ctk q8_0 -ctv q8_0"),
    refused("--context-shift CONTEXT_SHIFT", "no part of a prompt is dropped; raise -c, or shorten the conversation"),
    refused("--kv-unified-per-slot", "all slots share one context; name it with -c"),
    refused(
        "--rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow "
        f"--yarn-beta-fast {ROPE_VARIABLES}",
        "the file's own values apply; stretch the context with --rope-scaling and --rope-scale",
    ),
    refused("--override-kv", "change the file with gguf-new-metadata"),
    refused("--control-vector --control-vector-scaled --control-vector-layer-range", "use an adapter with --lora"),
    refused("--samplers --sampler-seq --sampling-seq", "the order is llama-server's default; leave it out"),
    refused("--adaptive-target --adaptive-decay", "use another sampler, such as --mirostat"),
    refused("--grammar --grammar-file -j --json-schema -jf --json-schema-file", IN_THE_REQUEST),
    refused(
        "-l --logit-bias --ignore-eos -r --reverse-prompt --dry-sequence-breaker --no-cache-prompt", IN_THE_REQUEST
    ),
    refused("--numa -C --cpu-mask -Cr --cpu-range --cpu-strict NUMA", "run fitserve under numactl or taskset"),
    refused("--ssl-key-file --ssl-cert-file --api-prefix SSL_KEY_FILE API_PREFIX", "put a reverse proxy in front"),
    refused("--slot-save-path", "use --disk-cache SIZE, which keeps conversations by itself"),
    refused("--log-file --log-prompts-dir LOG_FILE", "redirect stderr, where the log goes; it never holds prompts"),
    refused("--models-preset MODELS_PRESET", "list the models in a --config file"),
    refused("--models-memory-margin", "use --margin"),
    refused("--props ENDPOINT_PROPS", "GET /props always works, and changes nothing; leave it out"),
    refused("-mmu --mmproj-url MMPROJ_URL", "download the file, and name it with --mmproj"),
    refused("-dr --docker-repo DOCKER_REPO", "name a hub repository with -hf"),
    refused("--list-devices", "run `fitserve devices`"),
    refused("-cl --cache-list", "run `fitserve list`"),
    refused(
        "--path --media-path --tools -ag --agent --mcp-servers-config", "fitserve serves no files and runs no tools"
    ),
    refused("--image-min-tokens --image-max-tokens --spm-infill -sp --special", "the model's own way applies"),
)

BY_NAME = {name: flag for flag in FLAGS for name in flag.names.split() if name.startswith("-")}
BY_VARIABLE = {
    name if name.startswith("LLAMA_") else f"LLAMA_ARG_{name}": flag
    for flag in FLAGS
    for name in flag.names.split()
    if not name.startswith("-")
}
OUR_FLAGS = {name: option for option in OPTIONS.values() for name in (option.flag, option.short_flag) if name}
# Flags that both programs spell alike, but which `_combine_parts` must see.
SHARED_FLAGS = {
    "--rpc": valued("--rpc", "rpc"),
    "--lora": valued("--lora", "lora"),
    "--chat-template-kwargs": valued("--chat-template-kwargs", "chat_template_kwargs"),
}
JOINED_VALUE = re.compile(r"(-[a-z]+)(-?\d+k?)")  # as in -c4096

Values = dict[str, list[str]]  # by the name of an option or a part, in the order given


class Translation(NamedTuple):
    options: Values
    hub_variables: dict[str, str]  # such as HF_TOKEN, for the hub's client
    warnings: list[str]


def translate_flags(words: Sequence[str], take_a_value: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Return the command line with our long flags only, and the variables that it sets for the hub's client.

    `take_a_value` are the command's flags whose next word is a value, and so must not be translated.
    """
    translated: list[str] = []
    values: Values = defaultdict(list)
    rest = deque(words)
    while rest and rest[0] != "--":
        word = rest.popleft()
        name, value = _split_flag(word)
        if name in ("-fa", "--flash-attn") and value is None and _is_bare_switch(rest):
            value = "on"

        if flag := BY_NAME.get(name) or SHARED_FLAGS.get(name):
            if flag.takes_value and value is None:
                if not rest:
                    raise ConfigError(f"{name} needs a value")
                value = rest.popleft()
            _collect(flag, name, value or "", values)
            continue

        if option := OUR_FLAGS.get(name):
            word = option.flag if value is None else f"{option.flag}={value}"
        translated.append(word)
        if word in take_a_value and rest:
            translated.append(rest.popleft())

    translation = _translate(values)
    for name, given in translation.options.items():
        translated += [f"{OPTIONS[name].flag}={value}" for value in given]
    return [*translated, *rest], translation.hub_variables


def translate_variables(environ: Mapping[str, str]) -> Translation:
    """Read llama-server's variables.

    They may be set for llama-server alone, so one that cannot be honoured is only a warning, unless it is vital.
    """
    values: Values = defaultdict(list)
    warnings = []
    for name in sorted(environ.keys() & BY_VARIABLE.keys()):
        flag, value = BY_VARIABLE[name], environ[name].strip()
        is_off = not value or (not flag.takes_value and value.lower() in parsers.NO)
        if is_off and flag.option != "api_key":  # an empty key must be an error, and not open the server
            continue
        try:
            _collect(flag, name, value, values)
        except ConfigError as error:
            if name.removeprefix("LLAMA_ARG_") in VITAL_VARIABLES:
                raise ConfigError(f"{error}, and unset it") from None
            warnings.append(f"ignored: {error}")
    return _translate(values)._replace(warnings=warnings)


def _split_flag(word: str) -> tuple[str, str | None]:
    """Split `--ctx_size=4096` or `-c4096` into the flag's usual name and its value."""
    joined = JOINED_VALUE.fullmatch(word)
    if joined and (joined[1] in OUR_FLAGS or joined[1] in BY_NAME):
        return joined[1], joined[2]
    name, equals, value = word.partition("=")
    if name.startswith("--"):
        name = name.replace("_", "-")
    return name, value if equals else None


def _is_bare_switch(following: Sequence[str]) -> bool:
    """Whether `-fa` is followed by nothing, a flag or a model, and so is meant as the switch that it once was."""
    return not following or following[0].startswith("-") or bool(re.search(r"[/.]", following[0]))


def _collect(flag: Flag, name: str, given: str, values: Values) -> None:
    """Add what one flag or variable means to `values`, or refuse it."""
    choices = [choice.strip().lower() for choice in given.split(",")]
    if flag.advice and not set(choices) <= flag.by_value.keys():
        spelled = f"{name} {parsers.shown(given)}" if flag.by_value else name
        raise ConfigError(f"llama-server's {spelled} cannot be honoured: {flag.advice}")
    if flag.by_value:
        # Sorted, so that among several kinds of speculation the head's "true" comes last and wins.
        meanings = sorted(flag.by_value[choice] for choice in choices)
    else:
        meanings = [(flag.option, flag.value.replace("{}", given))]
    for option, value in meanings:
        if option:
            values[option].append(value)


def _translate(values: Values) -> Translation:
    options = {name: given for name, given in values.items() if not name.startswith("+")}
    parts = {name.removeprefix("+"): given[-1] for name, given in values.items() if name.startswith("+")}
    options |= {name: [value] for name, value in _combine_parts(parts, options)}
    for name, given in options.items():
        if OPTIONS[name].kind is not Kind.LIST:
            options[name] = given[-1:]
    if "unapplied" in parts:
        adapters = _parse(OPTIONS["lora"].parse, options.get("lora", []), "--lora")
        options["lora"] = [f"{adapter.path}:0" for adapter in adapters]
    hub_variables = {name: value for name, value in parts.items() if name.startswith("HF_")}
    return Translation(options, hub_variables, [])


def _combine_parts(parts: Mapping[str, str], options: Values) -> Iterator[tuple[str, str]]:
    """Yield the options, with their values, that take several of llama-server's flags or some conversion."""
    if "repository" in parts and "file" in parts:
        repository = parts["repository"].partition(":")[0]
        yield "model", f"{repository}:{parts['file']}"
    elif "repository" in parts:
        yield "model", parts["repository"]
    elif "file" in parts:
        raise ConfigError("-hff names a file of a repository; name that with -hf")

    if "aliases" in parts:
        first, _, others = parts["aliases"].partition(",")
        yield "id", first
        if others:
            yield "aliases", others

    if "k" in parts or "v" in parts:
        yield "kv_type", f"{parts.get('k', 'f16')}/{parts.get('v', 'f16')}"

    if "devices" in parts:
        nodes = [node for given in options.get("rpc", []) for node in given.split(",")]
        our_names = {f"RPC{index}": f"{node}/0" for index, node in enumerate(nodes)}
        yield "devices", ",".join(our_names.get(name, name) for name in parts["devices"].split(","))

    if "one_gpu" in parts:
        main_gpu = _parse(parsers.count(0, 15), parts.get("main_gpu", "0"), "--main-gpu")
        yield "tensor_split", "0," * main_gpu + "1"

    if parts.get("cache_ram", "-1") != "-1":
        yield "prompt_cache", f"{parts['cache_ram']}MiB"

    if "fit_target" in parts:
        margins = _parse(parsers.several(parsers.count(0)), parts["fit_target"], "--fit-target")
        yield "margin", f"{max(margins, default=0)}MiB"

    if "idle" in parts:
        yield "idle_unload", "0" if parts["idle"] == "-1" else parts["idle"]

    implied: dict[str, object] = {}
    if "thinking" in parts:
        implied["enable_thinking"] = parts["thinking"] == "true"
    if "effort" in parts:
        implied["reasoning_effort"] = parts["effort"]
    if implied:
        named = _parse(parsers.json_object, options.get("chat_template_kwargs", ["{}"])[-1], "--chat-template-kwargs")
        yield "chat_template_kwargs", json.dumps(implied | named)


def _parse(parse: parsers.Parser, value: object, flag: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None
