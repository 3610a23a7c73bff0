"""Other servers' flags, and what each means here. For a flag, the first rule that fits wins.

A flag that hotslot has too is listed only for the values that hotslot spells differently. The
tables in docs/vllm.md and docs/llama-cpp.md are checked against this one.
"""

from app.cli.other_servers.rules import Alias, Refused, Rule, Unneeded

# These two are no settings. They change what `-hf` and `-c` mean.
HF_FILE, KV_UNIFIED = "hf_file", "kv_unified"

_SAMPLING = "override_generation_config"
_TEMPLATE_VARIABLES = "default_chat_template_kwargs"

_LEARNT = "The syntax of tool calls and reasoning is learnt from the chat template."
_ALWAYS_ON = "This is always on."
_DEFAULT = "This is what hotslot does by default."
_ONE_CACHE = "All requests share one KV cache, which reuses any prefix that it holds."
_NO_TUNING = "Graphs need no tuning. `--enforce-eager` turns them off."
_ADAPTERS = "`--lora-modules` is all that adapters need."
_PROXY = "Leave it out, and put a reverse proxy in front."
_NO_SHIFT = "Leave it out. A reply ends when the context is full."
_ALWAYS_OFF = "This is always off."
_FROM_FILES = "The model's own files say whether it embeds or scores."
_ONE_MACHINE = (
    "Use `--tensor-parallel-size` to split a model over one machine's cards, and `--replicas` "
    "for more machines."
)
_NO_OFFLOAD = (
    "A model is never split between a card and the CPU. Leave it out, and use a smaller "
    "quantization or `--device cpu` if the model does not fit."
)
_NO_FLOAT16 = "hotslot has no float16. bfloat16 takes the same memory, but rounds differently."
_NO_WINDOW = "The penalty has no window, where llama.cpp looks at the last 64 tokens."
_CACHE_STAYS_ON = (
    "Prefix caching cannot be turned off. Leave it out, and give a request a `cache_salt` of its "
    "own if it must share nothing."
)
_EDIT_CONFIG = "Leave it out, and make the change in config.json in a local copy of the model."

_VLLM: list[Rule] = [
    Alias("-tp N", "tensor_parallel_size"),
    Unneeded("-dp --data-parallel-size 1", "One copy of the model is the default."),
    Alias("-dp --data-parallel-size N", "replicas"),
    Alias("--dtype half|float16", "dtype", to="bfloat16", caveat=_NO_FLOAT16),
    Alias("--dtype float", "dtype", to="float32"),
    Alias("--kv-cache-dtype bfloat16", "kv_cache_dtype", to="auto"),
    Alias("--model-impl transformers", "backend", to="transformers"),
    Alias("--model-impl auto|vllm", "backend", to="auto"),
    Alias("--task generate", "runner", to="generate"),
    Unneeded(
        "-q --quantization awq|awq_marlin|gptq|gptq_marlin|compressed-tensors|modelopt|mxfp4|gguf",
        "A quantized checkpoint's own files say what its format is.",
    ),
    Refused(
        "-q --quantization fp8|bitsandbytes",
        "Leave it out for an FP8 checkpoint. To quantize at load, use `--quantization int8` or "
        "`int4`. bitsandbytes checkpoints do not load.",
    ),
    Alias("-q NAME", "quantization"),
    Unneeded("--enable-auto-tool-choice", _LEARNT),
    Unneeded("--tool-call-parser --reasoning-parser NAME", _LEARNT),
    Unneeded("--enable-reasoning", _LEARNT),
    Unneeded("--enable-prefix-caching --enable-chunked-prefill", _ALWAYS_ON),
    Unneeded("--enable-prompt-tokens-details --enable-request-id-headers", _ALWAYS_ON),
    Unneeded("--enable-lora", _ADAPTERS),
    Unneeded("--max-loras --max-lora-rank --max-cpu-loras N", _ADAPTERS),
    Unneeded(
        "--trust-remote-code",
        "hotslot never runs code from a model's repository, and refuses a model that needs it.",
    ),
    Refused("--runner pooling", f"Leave it out. {_FROM_FILES}"),
    Unneeded(
        "--task --tokenizer-mode --load-format --config-format --generation-config "
        "--chat-template-content-format auto",
        _DEFAULT,
    ),
    Unneeded("--load-format safetensors|gguf", "The format is read from the model's files."),
    Unneeded("-pp --pipeline-parallel-size 1", "A model always runs as one stage."),
    Unneeded("--distributed-executor-backend mp|uni", "hotslot starts its own processes."),
    Unneeded(
        "--enable-expert-parallel -ep",
        "A split model's experts are always divided among its parts.",
    ),
    Unneeded("--disable-custom-all-reduce", "There is one way to add up a split model's results."),
    Unneeded("--swap-space N", "A preempted request is recomputed, and never swapped."),
    Unneeded("--cpu-offload-gb 0", _ALWAYS_OFF),
    Unneeded("--block-size N", "A page of the KV cache always holds 32 tokens."),
    Unneeded("--async-scheduling --no-async-scheduling", "Each back end decides this itself."),
    Unneeded("-O0 -O1 -O2 -O3", _NO_TUNING),
    Unneeded("-cc --compilation-config JSON", _NO_TUNING),
    Unneeded(
        "--attention-backend --guided-decoding-backend NAME",
        "hotslot has one of each for a device.",
    ),
    Unneeded(
        "--disable-log-requests --enable-log-requests --no-enable-log-requests "
        "--disable-log-stats --disable-uvicorn-access-log",
        "`--log-level` decides what is logged, and prompts never are.",
    ),
    Refused(
        "--kv-cache-dtype fp8|fp8_e4m3|fp8_e5m2",
        "Use `--kv-cache-dtype int8` on a CPU. On a card, leave it out.",
    ),
    Refused("-pp --pipeline-parallel-size --nnodes --node-rank N", _ONE_MACHINE),
    Refused("--distributed-executor-backend NAME", f"Leave it out. {_ONE_MACHINE}"),
    Refused("--cpu-offload-gb N", _NO_OFFLOAD),
    Refused("--no-enable-prefix-caching", _CACHE_STAYS_ON),
    Refused(
        "--no-enable-chunked-prefill",
        "Leave it out. `--max-num-batched-tokens` sets the largest chunk.",
    ),
    Refused(
        "-sc --speculative-config --speculative-model --num-speculative-tokens VALUE",
        "Use `--speculation ngram`, or on a CPU `--draft-model MODEL`.",
    ),
    Refused(
        "--tokenizer --tokenizer-mode --tokenizer-revision --hf-config-path VALUE",
        "Leave it out. The tokenizer and the config come from the model's own files, or from "
        "inside its GGUF file.",
    ),
    Refused(
        "--load-format --config-format NAME",
        "Leave it out. Only Hugging Face's safetensors layout and GGUF files load.",
    ),
    Refused(
        "--chat-template-content-format NAME",
        "Leave it out. The format is learnt from the chat template.",
    ),
    Refused(
        "--generation-config SOURCE",
        "Give the sampling defaults that you want with `--override-generation-config`.",
    ),
    Refused("--task --convert --pooler-config VALUE", f"Leave it out. {_FROM_FILES}"),
    Refused("--max-logprobs N", "Leave it out. A request may ask for up to 20."),
    Refused("--hf-overrides JSON", _EDIT_CONFIG),
    Refused(
        "--limit-mm-per-prompt --mm-processor-kwargs JSON",
        "Leave it out. To serve text only, use `--language-model-only`.",
    ),
    Refused("--allowed-local-media-path PATH", "Leave it out, and send images as `data:` URLs."),
    Refused("--download-dir PATH", "Set the environment variable `HF_HOME` instead."),
    Refused("--logits-processors NAME", "Use `--logits-processor module:factory`."),
    Refused(
        "--ssl-ca-certs --ssl-cert-reqs --middleware VALUE",
        "hotslot checks only API keys. For any other check of clients, put a reverse proxy in "
        "front before you leave this out.",
    ),
    Refused("--root-path --uds PATH", _PROXY),
]

_LLAMA_CPP: list[Rule] = [
    Alias("-m MODEL", "model"),
    Alias("-hf -hfr --hf-repo REPO", "model"),
    Alias("-hff --hf-file FILE", HF_FILE),
    Alias("-a --alias NAMES", "served_model_name"),
    Alias("-c --ctx-size 0", "max_model_len", to="auto"),
    Alias("-c --ctx-size N", "max_model_len"),
    Alias("-np --parallel N", "max_num_seqs"),
    Alias("-kvu --kv-unified", KV_UNIFIED, to="on"),
    Alias("-t N", "threads"),
    Alias("-n --predict --n-predict N", "max_reply_tokens"),
    Alias("-ub --ubatch-size N", "max_num_batched_tokens"),
    Alias("-ngl --gpu-layers --n-gpu-layers 0", "device", to="cpu"),
    Alias("-dev --device none", "device", to="cpu"),
    Alias("-dev --device cuda0", "device", to="cuda"),
    Alias("--temp --temperature N", _SAMPLING, key="temperature"),
    Alias("--top-k N", _SAMPLING, key="top_k"),
    Alias("--top-p N", _SAMPLING, key="top_p"),
    Alias("--min-p N", _SAMPLING, key="min_p"),
    Alias("--repeat-penalty N", _SAMPLING, key="repetition_penalty", caveat=_NO_WINDOW),
    Alias("--presence-penalty N", _SAMPLING, key="presence_penalty", caveat=_NO_WINDOW),
    Alias("--frequency-penalty N", _SAMPLING, key="frequency_penalty", caveat=_NO_WINDOW),
    Alias("--chat-template-file FILE", "chat_template"),
    Alias("--chat-template-kwargs JSON", _TEMPLATE_VARIABLES),
    Alias("-rea --reasoning on", _TEMPLATE_VARIABLES, key="enable_thinking", to="true"),
    Alias("-rea --reasoning off", _TEMPLATE_VARIABLES, key="enable_thinking", to="false"),
    Alias("--reasoning-budget 0", _TEMPLATE_VARIABLES, key="enable_thinking", to="false"),
    Alias(
        "-ctk -ctv --cache-type-k --cache-type-v q8_0",
        "kv_cache_dtype",
        to="int8",
        caveat="Keys and values both get 8 bits, in hotslot's own format and on a CPU only.",
    ),
    Alias("-ctk -ctv --cache-type-k --cache-type-v bf16", "kv_cache_dtype", to="auto"),
    Alias(
        "-ctk -ctv --cache-type-k --cache-type-v f16",
        "kv_cache_dtype",
        to="auto",
        caveat=_NO_FLOAT16,
    ),
    Alias("-md --model-draft --spec-draft-model -hfd --hf-repo-draft MODEL", "draft_model"),
    Alias("--no-mmproj", "language_model_only", to="true"),
    Alias("--cors-origins ORIGINS", "allowed_origins"),
    Alias("--ssl-cert-file FILE", "ssl_certfile"),
    Alias("--ssl-key-file FILE", "ssl_keyfile"),
    Alias("-to --timeout N", "client_timeout_seconds"),
    Alias("-v --verbose --log-verbose", "log_level", to="debug"),
    Alias("-lv N", "log_level"),
    Unneeded("--jinja", "Chat templates are always Jinja."),
    Unneeded(
        "-ngl --gpu-layers --n-gpu-layers -ngld --gpu-layers-draft N",
        "The whole model runs on one device, which is a card if there is one.",
    ),
    Unneeded(
        "-fa --flash-attn [on|off|auto|true|false|1|0]",
        "There is one attention kernel for a device.",
    ),
    Unneeded("-fit --fit [on|off]", "The KV cache is always fitted to the free memory."),
    Unneeded("-cb --cont-batching --cache-prompt --metrics", _ALWAYS_ON),
    Unneeded("--no-context-shift --no-slots", _ALWAYS_OFF),
    Unneeded(
        "--webui --ui --no-webui --no-ui",
        "The page at `/` is always served, and can do only what any client can.",
    ),
    Unneeded("-b --batch-size N", "`--max-num-batched-tokens` is the only batch size."),
    Unneeded("-tb --threads-batch --threads-http N", "`--threads` is the only thread count."),
    Unneeded("--mmap --no-mmap --no-warmup", "There is one way to load a model."),
    Unneeded("--mlock", "hotslot does not lock memory. Turn swap off to keep a model in RAM."),
    Unneeded("--numa --prio --poll VALUE", "hotslot places and paces its own threads."),
    Unneeded("--no-mmproj-offload", "A vision tower runs on the model's device."),
    Unneeded(
        "--cache-reuse -cram --cache-ram -sps --slot-prompt-similarity -dt --defrag-thold "
        "--ctx-checkpoints N",
        _ONE_CACHE,
    ),
    Unneeded("--swa-full", _ONE_CACHE),
    Unneeded(
        "--draft --draft-max --draft-min --draft-p-min --spec-draft-n-max --spec-draft-n-min N",
        "The length of a draft adapts by itself.",
    ),
    Unneeded("--reasoning-format auto|deepseek", "Reasoning always has a field of its own."),
    Unneeded("-rea --reasoning auto", _DEFAULT),
    Unneeded("-s --seed --reasoning-budget --repeat-last-n -1", _DEFAULT),
    Unneeded("--mirostat --dry-multiplier --xtc-probability --dynatemp-range 0|0.0", _ALWAYS_OFF),
    Unneeded("--typical --typical-p 1|1.0", _ALWAYS_OFF),
    Unneeded("-sm --split-mode none", _DEFAULT),
    Unneeded("-mg --main-gpu 0", _DEFAULT),
    Unneeded("--log-prefix --log-timestamps", _ALWAYS_ON),
    Unneeded("--log-colors [on|off|auto]", "The log has no colours."),
    Refused("-s --seed N", "Leave it out, and send `seed` with each request."),
    Refused(
        "--reasoning-budget --reasoning-effort VALUE",
        "Leave it out, and send a reasoning budget or effort with each request.",
    ),
    Refused("--reasoning-format NAME", "Leave it out. Reasoning always has a field of its own."),
    Refused("--repeat-last-n N", "Leave it out. Penalties have no window."),
    Refused(
        "--samplers --mirostat --typical --typical-p --top-nsigma --dry-multiplier "
        "--xtc-probability --dynatemp-range VALUE",
        "Leave it out. The samplers are temperature, top-k, top-p and min-p, in that order.",
    ),
    Refused(
        "--grammar --grammar-file -j --json-schema -jf --json-schema-file VALUE",
        "Leave it out, and send `grammar` or `json_schema` with each request.",
    ),
    Refused(
        "-ctk -ctv --cache-type-k --cache-type-v TYPE",
        "Use `q8_0` on a CPU, or leave it out for 16 bits.",
    ),
    Refused(
        "-mm --mmproj FILE",
        "Leave it out, and keep the file in the model's folder, with `mmproj` in its name.",
    ),
    Refused(
        "--lora --lora-scaled FILE",
        "Adapters in GGUF do not load. Use `--lora-modules NAME=PATH` with the PEFT original.",
    ),
    Refused(
        "--embedding --embeddings --rerank --reranking",
        "Leave it out, and give the model's original Hugging Face id in place of its GGUF file. "
        "Embedders and rerankers load from safetensors only.",
    ),
    Refused("--pooling TYPE", "Leave it out. The model's own files say how it pools."),
    Refused("-cmoe --cpu-moe -nkvo --no-kv-offload", _NO_OFFLOAD),
    Refused("-ncmoe --n-cpu-moe -ot --override-tensor VALUE", _NO_OFFLOAD),
    Refused(
        "-sm --split-mode -ts --tensor-split -mg --main-gpu -dev VALUE",
        "Use `--tensor-parallel-size N` for several cards, and choose them with the environment "
        "variable `CUDA_VISIBLE_DEVICES`.",
    ),
    Refused("--rpc SERVERS", _ONE_MACHINE),
    Refused(
        "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx "
        "--override-kv VALUE",
        "Leave it out, and use a model whose own config or GGUF metadata has that value.",
    ),
    Refused("--context-shift", _NO_SHIFT),
    Refused("--keep N", _NO_SHIFT),
    Refused("--no-jinja", "Leave it out. Chat templates are always Jinja."),
    Refused("--no-cache-prompt", _CACHE_STAYS_ON),
    Refused("--slot-save-path PATH", "Use `--prompt-cache-dir PATH`, which saves by itself."),
    Refused("--slots --props", "Leave it out. `/metrics` and `/v1/models` describe the server."),
    Refused("--models-dir --models-preset PATH", "List the models in a TOML file for `--config`."),
    Refused("-mu --model-url URL", "Download the file, or give its huggingface.co link as MODEL."),
    Refused("-hft --hf-token TOKEN", "Set the environment variable `HF_TOKEN` instead."),
    Refused("--offline", "Set the environment variable `HF_HUB_OFFLINE=1` instead."),
    Refused("--log-file FILE", "The log goes to standard error, so use `2>FILE`."),
    Refused("--api-prefix --path PATH", _PROXY),
]

_LIGHTLLM: list[Rule] = [
    Alias("--model_dir MODEL", "model"),
    Alias("--model_name NAME", "served_model_name"),
    Alias("--max_req_total_len N", "max_model_len"),
    Alias("--running_max_req_size N", "max_num_seqs"),
    Alias("--batch_max_tokens N", "max_num_batched_tokens"),
    Alias("--mem_fraction N", "gpu_memory_utilization"),
    Alias("--tp N", "tensor_parallel_size"),
    Alias("--disable_cudagraph", "enforce_eager", to="true"),
    Unneeded("--enable_prefill_cudagraph", "Short prompts replay graphs by default."),
    Unneeded("--enable_multimodal", "A model with a vision tower reads images by default."),
    Unneeded("--output_constraint_mode NAME", "Structured output is always on."),
    Refused("--chunked_prefill_size N", "Use `--max-num-batched-tokens`."),
    Refused("--max_total_token_num N", "Use `--kv-cache-memory-bytes`."),
    Refused("--data_type TYPE", "Use `--dtype`."),
    Refused("--run_mode MODE", "Leave it out. One process reads prompts and writes replies."),
]

RULES = {"vLLM": _VLLM, "llama.cpp": _LLAMA_CPP, "LightLLM": _LIGHTLLM}
