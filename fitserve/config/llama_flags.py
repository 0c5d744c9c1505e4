"""llama-server's command line and variables, as ours. Flags that both programs spell alike are not here."""

from collections.abc import Mapping
from typing import NamedTuple


class Flag(NamedTuple):
    names: str  # a word in capitals is its variable, after LLAMA_ARG_
    takes_value: bool
    # Our key and its value, in which {} stands for the one that was given. Without a key, it changes nothing here.
    # A key that begins with + is only a part of one, which `llama_words` puts together.
    key: str = ""
    value: str = "{}"
    by_value: Mapping[str, tuple[str, str]] = {}  # where only these values can be honoured
    advice: str = ""  # for what cannot be


def valued(names: str, key: str = "", value: str = "{}") -> Flag:
    return Flag(names, True, key, value)


def switch(names: str, key: str = "", value: str = "true") -> Flag:
    return Flag(names, False, key, value)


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
    # Not to be had
    refused("-nkvo --no-kv-offload", "the cache goes where its layers do; lower -ngl, or use -ctk q8_0 -ctv q8_0"),
    refused("--context-shift CONTEXT_SHIFT", "no part of a prompt is dropped; raise -c, or shorten the conversation"),
    refused(
        "-ncffn --n-cpu-ffn N_CPU_FFN", "move whole layers with -ngl, or leave it out and fitserve places what fits"
    ),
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
