"""What each of llama-server's flags and variables means here. Flags that both spell alike are not in the table."""

from collections.abc import Mapping
from typing import NamedTuple

from fitserve.config.options import OPTIONS
from fitserve.fit.memory import HEAD_KINDS


class Flag(NamedTuple):
    names: str  # separated by spaces; a word in capitals is its variable, after LLAMA_ARG_
    takes_value: bool
    # The option that it sets, or nothing if it has no effect here. A name after + is only a part of an option, which
    # `llama_translation.py` puts together with other parts.
    option: str = ""
    value: str = "{}"  # in which {} stands for the one that was given
    by_value: Mapping[str, tuple[str, str]] = {}  # the option and value for each value that can be honoured
    advice: str = ""  # for what cannot be honoured
    changes_plan: bool = True  # if not, `plan` only warns of that


def valued(names: str, option: str = "", value: str = "{}") -> Flag:
    return Flag(names, True, option, value)


def switch(names: str, option: str = "", value: str = "true") -> Flag:
    return Flag(names, False, option, value)


def only(names: str, advice: str, by_value: Mapping[str, tuple[str, str]], *, changes_plan: bool = True) -> Flag:
    return Flag(names, True, by_value=by_value, advice=advice, changes_plan=changes_plan)


def refused(names: str, advice: str, *, unless: str = "", changes_plan: bool = False) -> Flag:
    """A flag with a value. `unless` has those that ask for nothing."""
    return only(names, advice, dict.fromkeys(unless.split(), NOTHING), changes_plan=changes_plan)


def refused_switch(names: str, advice: str, *, changes_plan: bool = False) -> Flag:
    return Flag(names, False, advice=advice, changes_plan=changes_plan)


NOTHING = ("", "")
NO_THINKING, THINKING = ("+thinking", "false"), ("+thinking", "true")
NGRAM_KINDS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
IN_THE_REQUEST = "send it with each request"
SAMPLER_ORDER = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"
OWN_ROPE = "the file's own values apply; stretch the context with --rope-scaling and --rope-scale"
NO_TOOLS = "fitserve serves no files and runs no tools"
YARN_VARIABLES = "YARN_EXT_FACTOR YARN_ATTN_FACTOR YARN_BETA_SLOW YARN_BETA_FAST"
# Without these, the model would compute something else.
VITAL_VARIABLES = ("ROPE_FREQ_BASE", "ROPE_FREQ_SCALE", *YARN_VARIABLES.split())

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
    valued("-mmdev --mmproj-device", "+projector_device"),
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
        changes_plan=False,
    ),
    switch("--reasoning-preserve", "+preserve"),
    switch("--no-reasoning-preserve", "+preserve", "false"),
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
    valued("YARN_ORIG_CTX", "yarn_orig_ctx"),
    valued("RPC", "rpc"),
    valued("--spec-draft-n-max --draft-max --draft-n SPEC_DRAFT_N_MAX DRAFT_MAX", "speculation"),
    only(
        "--spec-type SPEC_TYPE",
        "use none, an ngram kind, or draft- with simple, mtp, eagle3, dflash, dflash2 or dspark",
        {"none": ("speculation", "0")}
        | {f"draft-{kind}": ("mtp", "true") for kind in HEAD_KINDS}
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
    valued("-r --reverse-prompt", "stop"),
    valued("-n --predict --n-predict N_PREDICT", "max_tokens"),
    # The server
    valued("HOST", "host"),
    valued("PORT", "port"),
    valued("LLAMA_API_KEY", "api_key"),
    valued("API_KEY_FILE", "api_key_file"),
    valued("SSL_CERT_FILE", "ssl_cert_file"),
    valued("SSL_KEY_FILE", "ssl_key_file"),
    valued("CORS_ORIGINS", "cors_origins"),
    valued("MODELS_DIR", "models_dir"),
    valued("MODELS_PRESET", "models_preset"),
    valued("--sleep-idle-seconds", "+idle"),
    switch("--log-verbose", "verbose"),
    switch("--log-jsonl LOG_JSONL", "log_format", "json"),
    switch("--no-log-jsonl", "log_format", "text"),
    # Always so here, or chosen by fitserve
    switch("--jinja --no-jinja --embedding --embeddings --metrics --slots --no-slots --warmup --no-warmup --mmap"),
    switch("-cb --cont-batching -nocb --no-cont-batching -kvu --kv-unified -no-kvu --no-kv-unified -kvo --kv-offload"),
    switch("--no-context-shift --cache-prompt --cache-idle-slots --no-cache-idle-slots --mmproj-auto --mmproj-offload"),
    switch("--ui --webui --no-ui --no-webui --perf --no-perf -e --escape --no-escape -bs --backend-sampling"),
    switch("--log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --spec-default"),
    switch("--models-autoload --check-tensors --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent"),
    switch("--props ENDPOINT_PROPS ENDPOINT_METRICS ENDPOINT_SLOTS --reuse-port --no-skip-chat-parsing"),
    switch("--no-cors-credentials --spec-draft-backend-sampling --no-spec-draft-backend-sampling"),
    switch("-cmoed --cpu-moe-draft --spec-draft-cpu-moe"),
    valued("-fit --fit -tb --threads-batch --threads-http -to --timeout --sse-ping-interval --keep --cache-reuse"),
    valued("-sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step"),
    valued("-lv --verbosity --log-verbosity --log-colors --tags --prio --prio-batch --poll --poll-batch -dt"),
    valued("--defrag-thold --models-max -lzm --lazy-mode -td --threads-draft -tbd --threads-batch-draft"),
    valued("-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft --spec-draft-device"),
    valued("-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v -cd"),
    valued("--spec-draft-n-min --draft-min --draft-n-min --spec-draft-p-min --draft-p-min --spec-draft-p-split"),
    valued("--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-simple-size-n"),
    valued("--spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --ctx-size-draft"),
    valued("--spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-size-n"),
    valued("--spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits --spec-ngram-size-m --spec-ngram-min-hits"),
    valued("-lcs --lookup-cache-static -lcd --lookup-cache-dynamic --draft-p-split --spec-draft-sampling"),
    valued("--spec-draft-threads --spec-draft-threads-batch --spec-draft-n-ubatch N_GPU_LAYERS_DRAFT"),
    valued("--spec-draft-prio --prio-draft --spec-draft-prio-batch --prio-batch-draft --spec-draft-poll --poll-draft"),
    valued("--spec-draft-poll-batch --poll-batch-draft -otd --override-tensor-draft --spec-draft-override-tensor"),
    valued("-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe --moe-cache-cpu-share"),
    valued("--ui-config --webui-config --ui-config-file --webui-config-file --cors-methods --cors-headers"),
    valued("--mtmd-batch-max-tokens --adaptive-decay CHECKPOINT_MIN_SPACING_NT"),
    valued("SPEC_DRAFT_CACHE_TYPE_K SPEC_DRAFT_CACHE_TYPE_V"),
    # Refused, since they would change the plan or the model
    refused_switch(
        "-nkvo --no-kv-offload",
        "the cache goes where its layers do; lower -ngl, or use -ctk q8_0 -ctv q8_0",
        changes_plan=True,
    ),
    refused("--kv-unified-per-slot", "all slots share one context; name it with -c", changes_plan=True),
    refused("--rope-freq-base ROPE_FREQ_BASE", OWN_ROPE, unless="0"),
    refused("--rope-freq-scale ROPE_FREQ_SCALE", OWN_ROPE, unless="0", changes_plan=True),
    refused(
        f"--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast {YARN_VARIABLES}",
        OWN_ROPE,
        unless="-1",
    ),
    refused("--override-kv", "change the file with gguf-new-metadata", changes_plan=True),
    refused("--ple --shard", "join the files with llama-gguf-split --merge", changes_plan=True),
    refused("-mmu --mmproj-url MMPROJ_URL", "download the file, and name it with --mmproj", changes_plan=True),
    refused("-dr --docker-repo DOCKER_REPO", "name a hub repository with -hf", changes_plan=True),
    refused(
        "--image-min-tokens --image-max-tokens",
        "the model's own limits apply; leave it out",
        unless="-1",
        changes_plan=True,
    ),
    refused_switch(
        "--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec "
        "--fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default --gpt-oss-120b-default "
        "--vision-gemma-4b-default --vision-gemma-12b-default",
        "name the model's repository with -hf",
        changes_plan=True,
    ),
    refused("--control-vector --control-vector-scaled --control-vector-layer-range", "use an adapter with --lora"),
    # Refused, since they would change answers
    refused_switch(
        "--context-shift CONTEXT_SHIFT", "no part of a prompt is dropped; raise -c, or shorten the conversation"
    ),
    refused(
        "--samplers --sampler-seq --sampling-seq",
        "the order is llama-server's default; leave it out",
        unless=f"{SAMPLER_ORDER} edskypmxt",
    ),
    refused("--adaptive-target", "use another sampler, such as --mirostat", unless="-1"),
    refused("--grammar --grammar-file -j --json-schema -jf --json-schema-file", IN_THE_REQUEST),
    refused("-l --logit-bias --dry-sequence-breaker", IN_THE_REQUEST),
    refused("--reasoning-budget-message THINK_BUDGET_MESSAGE", IN_THE_REQUEST),
    refused_switch("--ignore-eos --no-cache-prompt", IN_THE_REQUEST),
    refused_switch("--spm-infill -sp --special --skip-chat-parsing", "the model's own way applies; leave it out"),
    refused("--embd-normalize", "vectors have unit length; leave it out", unless="2"),
    refused("--spec-synth-len --spec-synth-rates", "every draft token is verified; leave it out"),
    # Refused, since the server would not do what they promise
    refused(
        "--numa NUMA -C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch -Cd --cpu-mask-draft "
        "--spec-draft-cpu-mask -Crd --cpu-range-draft --spec-draft-cpu-range -Cbd --cpu-mask-batch-draft "
        "--spec-draft-cpu-mask-batch",
        "run fitserve under numactl or taskset",
    ),
    refused(
        "--cpu-strict --cpu-strict-batch --cpu-strict-draft --spec-draft-cpu-strict --cpu-strict-batch-draft "
        "--spec-draft-cpu-strict-batch",
        "run fitserve under numactl or taskset",
        unless="0",
    ),
    refused("--api-prefix API_PREFIX", "put a reverse proxy in front"),
    refused_switch("--cors-credentials", "pages send no cookies here; use --api-key"),
    refused_switch("--connect", "fitserve opens no tunnel; use --host, or ssh -L"),
    refused("--connect-code", "fitserve opens no tunnel; use --host, or ssh -L"),
    refused("--slot-save-path", "use --disk-cache SIZE, which keeps conversations by itself"),
    refused("--log-file --log-prompts-dir LOG_FILE", "redirect stderr, where the log goes; it never holds prompts"),
    refused("--models-memory-margin", "use --margin", changes_plan=True),
    refused_switch("--no-models-autoload", "a request always loads its model; serve only those that may be loaded"),
    refused(
        "--path STATIC_PATH --media-path --tools --tools-runtime --mcp-servers-config --mcp-servers-json", NO_TOOLS
    ),
    refused_switch(
        "-ag --agent --ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls --allow-unauthenticated-tools "
        "--media-allow-private-urls",
        NO_TOOLS,
    ),
    refused("--video-fps --video-timestamp-interval --video-ffmpeg-dir", "fitserve takes no video; leave it out"),
    refused("--tts-lang --tts-voice", "answers are text; leave it out"),
    # Commands of their own
    refused_switch("--list-devices", "run `fitserve devices`", changes_plan=True),
    refused_switch("-cl --cache-list", "run `fitserve list`", changes_plan=True),
    refused_switch("--version", "run `fitserve --version`", changes_plan=True),
    refused_switch("--usage", "use --help", changes_plan=True),
    refused_switch("--completion-bash", "run `_FITSERVE_COMPLETE=bash_source fitserve`", changes_plan=True),
)

BY_NAME = {name: flag for flag in FLAGS for name in flag.names.split() if name.startswith("-")}
BY_VARIABLE = {
    name if name.startswith("LLAMA_") else f"LLAMA_ARG_{name}": flag
    for flag in FLAGS
    for name in flag.names.split()
    if not name.startswith("-")
}
OUR_FLAGS = {name: option for option in OPTIONS.values() for name in (option.flag, option.short_flag) if name}
