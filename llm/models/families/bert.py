"""BERT, and the RoBERTas, which number their positions and name their classifier otherwise."""

from llm.layers.pooling import PoolingNetwork
from llm.models.encoder_builder import EncoderBuilder
from llm.models.options import Options
from llm.models.registry import encoder_family
from llm.weights.pooling_config import PoolingMode


@encoder_family("bert", "roberta", "xlm-roberta", "camembert")
def bert(config: Options, mode: PoolingMode | None) -> PoolingNetwork:
    build, is_bert = EncoderBuilder(config, config.layer_norm_eps), config.model_type == "bert"
    padding_token = None if is_bert else int(config.pad_token_id)
    layers = [build.bert_embeddings(padding_token, config.type_vocab_size)]
    for index in range(config.num_hidden_layers):
        name = f"encoder.layer.{index}"
        inputs = [f"{name}.attention.self.{each}" for each in ("query", "key", "value")]
        attention = build.attention(inputs, f"{name}.attention.output.dense")
        layers.append(build.bert_layer(name, attention, "attention.output.LayerNorm"))
    if is_bert:
        classifier = build.tanh_classifier("pooler.dense", "classifier")
    else:
        classifier = build.tanh_classifier("classifier.dense", "classifier.out_proj")
    return build.network("embeddings.word_embeddings", layers, mode or classifier)
