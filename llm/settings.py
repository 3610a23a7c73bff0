"""The settings of one model's engine. The pool and the server extend them with their own."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Bytes = Annotated[int, Meta(ge=1)]
Name = Annotated[str, Meta(min_length=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Quantization = Literal["none", "int8", "int4"]
InstructionSet = Literal[
    "amx",
    "avx512_bf16",
    "avx512_vnni",
    "avx512",
    "avx_vnni",
    "avx2",
    "neon_i8mm",
    "neon",
    "portable",
]


def about(description: str, *other_names: str) -> Meta:
    return Meta(description=description, extra={"other_names": other_names})


class GenerationOverrides(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Replaces entries of a model's generation_config.json. None leaves one as it is."""

    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    max_new_tokens: Positive | None = None


class EngineSettings(Struct, frozen=True, kw_only=True):
    model: Annotated[
        Name,
        about(
            "The model to serve: a Hugging Face id, a folder or a GGUF file. Add `:QUANT` to an id "
            "or a folder to choose one of its GGUF files, as in `:Q4_K_M`."
        ),
    ] = "ibm-granite/granite-4.0-350m"
    revision: Annotated[
        Name | None,
        about("The branch, tag or commit to load, for a model on Hugging Face. Default: `main`."),
    ] = None
    device: Annotated[
        Literal["auto", "cpu", "cuda", "hpu"],
        about(
            "The device to run on. `auto` takes a Gaudi if there is one, then an NVIDIA card, then "
            "the CPU."
        ),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "hpu", "torch", "transformers"],
        about(
            "The code that runs the model. `cpu` is the C kernels, `cuda` is the Triton kernels, "
            "and `hpu` is for Gaudi. `torch` is a slow reference, and `transformers` uses that "
            "library's model classes. `auto` is the device's own back end, or `transformers` for a "
            "model family that hotslot lacks."
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"],
        about(
            "The number type of the weights and the KV cache. The `cpu` back end, and `hpu` on a "
            "Gaudi, have bfloat16 only. `auto` is bfloat16, except that `transformers` keeps a "
            "float32 checkpoint as it is."
        ),
    ] = "auto"
    quantization: Annotated[
        Quantization,
        about(
            "Quantizes the weights as they load, to save memory and time, on the `cpu` and `cuda` "
            "back ends. With `int4` the output matrix keeps 8 bits. A file that is already "
            "quantized needs no flag."
        ),
    ] = "none"
    runner: Annotated[
        Literal["auto", "generate"],
        about("With `generate`, a model writes text even if its files say that it is an embedder."),
    ] = "auto"
    language_model_only: Annotated[
        bool, about("Leaves out the model's vision tower, so that it reads text but no images.")
    ] = False
    speculation: Annotated[
        Literal["auto", "off", "ngram"],
        about(
            "With `ngram`, the server guesses the next tokens from the request's own text and "
            "checks several at once. `auto` is `ngram` on the `cpu` back end, where it never "
            "changes an answer, and `off` elsewhere."
        ),
    ] = "auto"
    draft_model: Annotated[
        Name | None,
        about(
            "A faster model that guesses tokens for the served one, on the `cpu` back end. It "
            "needs the same vocabulary, and may be the served model again. It never changes an "
            "answer."
        ),
    ] = None
    draft_quantization: Annotated[
        Quantization, about("Quantizes the draft model's weights as they load.")
    ] = "int8"
    lora_modules: Annotated[
        dict[Name, Name] | None,
        about(
            "The LoRA adapters to serve. Each is `NAME=PATH`, where PATH is a folder or a Hugging "
            "Face id. A request chooses one by giving its name as the `model`."
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "int8"],
        about(
            "The number type of the KV cache. `auto` is bfloat16. `int8` holds about twice the "
            "tokens, and needs the `cpu` back end."
        ),
    ] = "auto"
    instruction_set: Annotated[
        InstructionSet | None,
        about("The build of the C kernels to use. Default: the best that the CPU has."),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        about(
            "The number of compute threads. Replicas share out the hardware threads. Default: one "
            "for each physical core on 8 cores or more, and otherwise one for each usable hardware "
            "thread."
        ),
    ] = None
    tensor_parallel_size: Annotated[
        Annotated[int, Meta(ge=1, le=64)],
        about(
            "Splits the model over this many cards, or NUMA nodes of a CPU. Each part runs in its "
            "own process, and they share out `--threads`."
        ),
    ] = 1
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=2**31 - 1)] | None,
        about(
            "The context: the most tokens that one request's prompt and reply may have together. "
            "Default: `auto`, which is the model's own context, or as much of it as the KV cache "
            "holds."
        ),
    ] = None
    max_reply_tokens: Annotated[
        Positive | None,
        about(
            "The most tokens in any reply, even if the request asks for more. Default: the rest of "
            "the context."
        ),
    ] = None
    max_num_seqs: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        about(
            "The most requests that run at once. Others wait. Default: 16 for each usable hardware "
            "thread, up to 256, or 256 on a card."
        ),
    ] = None
    max_num_batched_tokens: Annotated[
        Positive,
        about(
            "The most tokens that one step of the model computes. A longer prompt takes several "
            "steps."
        ),
    ] = 2048
    kv_cache_memory_bytes: Annotated[
        Bytes | None,
        about(
            "The size of the KV cache, including any recurrent states. Default: room for 2,048 "
            "tokens and six recurrent states for each of `--max-num-seqs`, or for one whole "
            "context if that is more, but at most half of the memory that the weights and graphs "
            "leave (80% on a card)."
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(ge=0.01, le=1)] | None,
        about(
            "Sizes the model's KV cache and graphs as if the device had only this fraction of its "
            "memory. On a CPU that is the machine's memory. `--kv-cache-memory-bytes` overrules "
            "it. Default: all the free memory counts."
        ),
    ] = None
    prompt_cache_dir: Annotated[
        Name | None,
        about(
            "A folder in which computed prompts are saved, so that they outlast evictions and "
            "restarts. It needs the `cpu` back end."
        ),
    ] = None
    prompt_cache_bytes: Annotated[
        Bytes | None,
        about("The most bytes of files to keep in `--prompt-cache-dir`. Default: 16G."),
    ] = None
    max_graph_capture_tokens: Annotated[
        Count | None,
        about(
            "The largest step with prompt tokens that replays a captured graph, in padded tokens. "
            "Larger steps bypass the graphs. On `cpu` and `hpu`, the prompts' padded context "
            "counts too. Default: `--max-num-batched-tokens`.",
            "max-cudagraph-capture-size",
            "prefill_cudagraph_max_handle_token",
        ),
    ] = None
    graph_memory_bytes: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        about(
            "The most memory that captured graphs may hold. 0 allows none, and -1 sets no limit. "
            "Default: a tenth of what the weights leave free."
        ),
    ] = None
    enforce_eager: Annotated[
        bool, about("Captures no graphs, so that every step runs one kernel at a time.")
    ] = False
    chat_template: Annotated[
        Name | None,
        about("The chat template, as a Jinja file or as its text. Default: the model's own."),
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        about(
            "Variables to give the chat template in every chat, as a JSON object. A request's own "
            "values win."
        ),
    ] = None
    override_generation_config: Annotated[
        GenerationOverrides | None,
        about(
            "Sampling defaults to use in place of the model's own, as a JSON object. A request's "
            "own values win."
        ),
    ] = None
    logits_processor: Annotated[
        Name | None,
        about("A Python function that edits the logits of every token, named as `module:factory`."),
    ] = None
