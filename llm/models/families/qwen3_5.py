"""Qwen3.5, Qwen3.6 and Qwen3-Next: gated DeltaNet, with gated attention in every few layers."""

from dataclasses import replace

import torch

from llm.layers.attention import Attention
from llm.layers.decoder import Decoder
from llm.layers.deltanet import GatedDeltaNet
from llm.models.builder import Builder, either, rows_by_head
from llm.models.families.qwen3 import feed_forward
from llm.models.options import Options
from llm.models.recurrent import conv_spec, scan_spec
from llm.models.registry import family, wrapper
from llm.ops.norm import Norm
from llm.ops.scan import ScanSpec
from llm.weights.specs import Part, Vector, joined, linear_matrix, linear_part

wrapper("qwen3_5", "qwen3_5_moe", towers=("visual",))


@family("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
def qwen3_5(config: Options) -> Decoder:
    build, layers = Builder.for_llama_like(config, norm_offset=1), []
    # Only the attention layers read these, if there are any.
    config.ignore("num_attention_heads", "num_key_value_heads", "head_dim", "rope_parameters")
    for index, kind in enumerate(build.layer_types("full_attention", "linear_attention")):
        name = f"layers.{index}"
        if kind == "full_attention":
            mixer: Attention | GatedDeltaNet = _gated_attention(build, f"{name}.self_attn")
        else:
            mixer = _deltanet(build, f"{name}.linear_attn")
        layers.append(build.layer(name, mixer, feed_forward(build, f"{name}.mlp", index)))
    # A text-only config is sometimes put on the whole model's weights.
    return build.decoder(layers, skipped=(r"^mtp\.", r"^model\.visual\."))


def _gated_attention(build: Builder, name: str) -> Attention:
    attention = build.attention(name, rope=build.rope(), head_norms=("q_norm", "k_norm"))
    _, keys, values = attention.input.layouts[0]
    by_head = rows_by_head(attention.spec.heads, build.head_dim, build.head_dim)
    rows = torch.cat(by_head).flatten()
    return replace(
        attention,
        input=joined(linear_part(f"{name}.q_proj", len(rows), build.hidden, rows), keys, values),
        projections=("queries", "gates", "keys", "values"),
    )


def _deltanet(build: Builder, name: str) -> GatedDeltaNet:
    config = build.config
    scan = scan_spec(
        name,
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
    )
    width = scan.heads * scan.value_dim
    channels = 2 * scan.key_heads * scan.key_dim + width
    inputs = joined(
        linear_part(f"{name}.in_proj_qkv", channels, build.hidden),
        linear_part(f"{name}.in_proj_z", width, build.hidden),
    )
    controls = [linear_part(f"{name}.in_proj_{each}", scan.heads, build.hidden) for each in "ba"]
    if config.model_type == "qwen3_next":
        by_key_head, controls = _parts_by_key_head(build, name, scan)
        inputs = either(joined(*by_key_head), inputs)  # GGUF has them as Qwen3.5 does.
    # All heads share these weights, and unlike the other norms' they have no offset.
    norm_weight = Vector(
        name=f"{name}.norm.weight",
        shape=(scan.value_dim,),
        transform=lambda w: w.repeat(scan.heads),
    )
    return GatedDeltaNet(
        input=inputs,
        controls=joined(*controls, role="precise"),
        conv=conv_spec(f"{name}.conv1d", channels, config.linear_conv_kernel_dim, build.activation),
        scan=scan,
        norm=Norm(norm_weight, build.epsilon, group=scan.value_dim),
        output=linear_matrix(f"{name}.out_proj", build.hidden, width),
    )


def _parts_by_key_head(build: Builder, name: str, scan: ScanSpec) -> tuple[list[Part], list[Part]]:
    """Qwen3-Next keeps all the rows that belong to one key head together."""

    def sorted_part(module: str, *widths: int) -> Part:
        rows = torch.cat([each.flatten() for each in rows_by_head(scan.key_heads, *widths)])
        return linear_part(f"{name}.{module}", len(rows), build.hidden, rows)

    heads = scan.heads // scan.key_heads
    values = heads * scan.value_dim
    inputs = sorted_part("in_proj_qkvz", scan.key_dim, scan.key_dim, values, values)
    return [inputs], [sorted_part("in_proj_ba", heads, heads)]
