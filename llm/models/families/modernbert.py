"""ModernBERT: RoPE, windows in most layers, a gated MLP, and a norm before each block."""

from llm.layers.block import Layer
from llm.layers.encoder import ApplyNorm, PreNorm
from llm.layers.pooling import Dense, PoolingNetwork
from llm.models.builder import Builder
from llm.models.encoder_builder import Classifier, EncoderBuilder
from llm.models.options import Options
from llm.models.registry import encoder_family
from llm.weights.pooling_config import PoolingMode


@encoder_family("modernbert")
def modernbert(config: Options, mode: PoolingMode | None) -> PoolingNetwork:
    # These steer only pretraining, or transformers' kernels. Biases are read where they are stored.
    config.ignore("decoder_bias", "sparse_prediction", "sparse_pred_ignore_index")
    config.ignore("deterministic_flash_attn", "classifier_bias")
    build = EncoderBuilder(config, config.norm_eps, config.norm_bias)
    shared = Builder(config, config.norm_eps, build.activation(config.hidden_activation))
    radii = {"full_attention": None, "sliding_attention": config.local_attention // 2}
    layers: list[Layer] = [(ApplyNorm(build.norm("embeddings.norm"), in_place=True),)]
    for name, kind in zip(shared.layer_names, shared.layer_types(*radii), strict=True):
        attention = build.attention(
            [f"{name}.attn.Wqkv"], f"{name}.attn.Wo", rope=shared.rope(kind), radius=radii[kind]
        )
        # The embeddings' norm serves the first layer too.
        attention_norm = build.norm(f"{name}.attn_norm") if len(layers) > 1 else None
        mlp = shared.mlp(f"{name}.mlp", names=("Wi", "Wo"))
        layers.append(
            (PreNorm(attention_norm, attention), PreNorm(build.norm(f"{name}.mlp_norm"), mlp))
        )
    dense = Dense(
        build.head_matrix("head.dense", build.hidden),
        build.activation(config.classifier_activation),
    )
    classifier = Classifier(
        mode=config.classifier_pooling,
        stages=(dense, ApplyNorm(build.norm("head.norm"), in_place=True)),
        output=build.head_matrix("classifier", 1),
    )
    final_norm = ApplyNorm(build.norm("final_norm"), in_place=True)
    return build.network("embeddings.tok_embeddings", layers, mode or classifier, (final_norm,))
