"""Llama, and the families that differ from it only by sliding windows."""

from llm.layers.attention import Attention
from llm.layers.decoder import Decoder
from llm.models.builder import Builder
from llm.models.options import Options
from llm.models.registry import family


@family("llama")
def llama(config: Options) -> Decoder:
    build = Builder.for_llama_like(config)
    return build.decoder(
        [
            build.layer(
                name,
                build.attention(f"{name}.self_attn", rope=build.rope()),
                build.mlp(f"{name}.mlp"),
            )
            for name in build.layer_names
        ]
    )


@family("mistral", "qwen2")
def mistral(config: Options) -> Decoder:
    build = Builder.for_llama_like(config)
    return build.decoder(
        [
            build.layer(name, attention, build.mlp(f"{name}.mlp"))
            for name, attention in windowed_attentions(build).items()
        ]
    )


def windowed_attentions(
    build: Builder, head_norms: tuple[str, str] | None = None
) -> dict[str, Attention]:
    """Each layer's attention, by the layer's name. Without layer types, every layer slides."""
    # transformers has already turned these into the window and the layer types.
    build.config.ignore("use_sliding_window", "max_window_layers")
    kinds = build.layer_types("full_attention", "sliding_attention", default="sliding_attention")
    return {
        name: build.attention(
            f"{name}.self_attn",
            rope=build.rope(kind),
            window=build.window(kind),
            head_norms=head_norms,
        )
        for name, kind in zip(build.layer_names, kinds, strict=True)
    }
