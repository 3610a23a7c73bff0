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
            "A Hugging Face model id, a folder or a GGUF file. After an id or a folder, `:QUANT` "
            "picks one of its GGUF models."
        ),
    ] = "ibm-granite/granite-4.0-350m"
    revision: Annotated[
        Name | None, about("A branch, tag or commit of a model on the hub. Default: `main`.")
    ] = None
    device: Annotated[
        Literal["auto", "cpu", "cuda", "hpu"],
        about("Where to run. `auto` is a Gaudi, else an NVIDIA card, else the CPU."),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "hpu", "torch", "transformers"],
        about(
            "`cpu` is the C kernels, `cuda` the Triton kernels, `hpu` static shapes for Gaudi, "
            "`torch` the slow reference, and `transformers` runs that library's own model classes. "
            "`auto` is the device's own for the families that it knows."
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"],
        about(
            "Type of the weights and the KV cache. The `cpu` back end, and `hpu` on a Gaudi, have "
            "bfloat16 only. `auto` is bfloat16, or on `transformers` float32 if the checkpoint is."
        ),
    ] = "auto"
    quantization: Annotated[
        Quantization,
        about(
            "Quantizes floats as they load, on the `cpu` and `cuda` back ends. With `int4` the "
            "output matrix has 8 bits. A quantized file needs no flag."
        ),
    ] = "none"
    runner: Annotated[
        Literal["auto", "generate"],
        about("`generate` has a model write text, even if its files say that it embeds."),
    ] = "auto"
    language_model_only: Annotated[
        bool, about("Leaves a model's vision tower out, so that it reads text only.")
    ] = False
    speculation: Annotated[
        Literal["auto", "off", "ngram"],
        about(
            "`ngram` drafts tokens from the request's own text. `auto` is `ngram` on the `cpu` "
            "back end, where it never changes an answer."
        ),
    ] = "auto"
    draft_model: Annotated[
        Name | None,
        about(
            "A faster model with the same vocabulary, or the served one again, that drafts "
            "tokens for it on the `cpu` back end. It never changes an answer."
        ),
    ] = None
    draft_quantization: Annotated[
        Quantization, about("Quantizes the draft model's weights as they load.")
    ] = "int8"
    lora_modules: Annotated[
        dict[Name, Name] | None,
        about(
            "LoRA adapters, each as `NAME=PATH` with a folder or a Hugging Face id. A request "
            "chooses one by giving its name as the `model`."
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "int8"],
        about("The type of the cached keys and values, on the `cpu` back end. `auto` is bf16."),
    ] = "auto"
    instruction_set: Annotated[
        InstructionSet | None,
        about("Which build of the C kernels to use. Default: the best that the CPU has."),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        about(
            "Compute threads. Default: one for each physical core from 8 cores up, else for each "
            "usable hardware thread. Replicas share out the hardware threads."
        ),
    ] = None
    tensor_parallel_size: Annotated[
        Annotated[int, Meta(ge=1, le=64)],
        about(
            "Splits the model over this many cards, or NUMA nodes of a CPU, with a process for "
            "each. They share out `threads`."
        ),
    ] = 1
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=2**31 - 1)] | None,
        about("Context length in tokens. Default: the model's, or what the KV cache holds."),
    ] = None
    max_reply_tokens: Annotated[
        Positive | None,
        about("Most tokens in a reply, whatever it asks for. Default: the rest of the context."),
    ] = None
    max_num_seqs: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        about(
            "Most requests in a batch. Default: 16 a usable hardware thread, at most 256; on a "
            "card, 256."
        ),
    ] = None
    max_num_batched_tokens: Annotated[Positive, about("Most tokens in one step.")] = 2048
    kv_cache_memory_bytes: Annotated[
        Bytes | None,
        about(
            "Size of the KV cache, recurrent states included. Default: 2,048 tokens and six "
            "states for each of `max-num-seqs`, or one whole context if that is more, within half "
            "of the memory that the weights and graphs leave (80% on a card). Models share that "
            "memory, and a given `max-model-len` may take more of it."
        ),
    ] = None
    prompt_cache_dir: Annotated[
        Name | None,
        about(
            "A folder in which computed prompts outlast evictions and restarts, on the `cpu` back "
            "end. Default: none."
        ),
    ] = None
    prompt_cache_bytes: Annotated[
        Bytes | None, about("Most bytes of files in `prompt-cache-dir`. Default: 16G.")
    ] = None
    max_graph_capture_tokens: Annotated[
        Count | None,
        about(
            "A step with prompt tokens bypasses the graphs when its padded new tokens exceed this. "
            "On `cpu` and `hpu` its prompts' padded context counts too. Default: "
            "`max-num-batched-tokens`.",
            "max-cudagraph-capture-size",
            "prefill_cudagraph_max_handle_token",
        ),
    ] = None
    graph_memory_bytes: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        about(
            "Most memory that captured graphs may hold: 0 is none, -1 no limit. Default: a "
            "tenth of what the weights leave free."
        ),
    ] = None
    enforce_eager: Annotated[bool, about("Capture no graphs.")] = False
    chat_template: Annotated[
        Name | None, about("A Jinja file, or its text. Default: the model's own template.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        about("Template variables for every chat, as a JSON object. A request's own values win."),
    ] = None
    override_generation_config: Annotated[
        GenerationOverrides | None,
        about(
            "Sampling defaults in place of the model's own, as a JSON object. A request's own "
            "values win."
        ),
    ] = None
    logits_processor: Annotated[
        Name | None, about("A Python hook that edits every token's logits, as `module:factory`.")
    ] = None
