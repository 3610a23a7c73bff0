"""SmolLM3: Llama, with no RoPE in every few layers."""

from dataclasses import replace

from llm.layers.decoder import Decoder
from llm.models.builder import Builder
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family


@family("smollm3")
def smollm3(config: Options) -> Decoder:
    config.ignore("no_rope_layer_interval")  # transformers has turned it into a list of layers.
    build, layers = Builder.for_llama_like(config), []
    for index, (name, attention) in enumerate(windowed_attentions(build).items()):
        if not config.no_rope_layers[index]:  # Despite its name, it marks the layers with RoPE.
            attention = replace(attention, spec=replace(attention.spec, rope=None))
        layers.append(build.layer(name, attention, build.mlp(f"{name}.mlp")))
    return build.decoder(layers)
