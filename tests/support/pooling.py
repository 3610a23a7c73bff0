"""Models that embed or score: the real ones, small random ones, and transformers' results."""

import json
import shutil

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from llm.frontend.events import Failed
from llm.frontend.request import Pooling, RawPrompt, Request
from tests.support.engine import Harness
from tests.support.models import SMALL_VOCAB, folder_of

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
XLM_ROBERTA = "ibm-granite/granite-embedding-107m-multilingual"
MODERNBERT = "ibm-granite/granite-embedding-small-english-r2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# No width is a multiple of a panel, a strip or a vector.
_SHAPE = {
    "hidden_size": 70,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "vocab_size": SMALL_VOCAB,
    "max_position_embeddings": 402,
    "initializer_range": 0.15,
    "pad_token_id": 1,
}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, pooling, *further):
    """`pooling` is the pooling module's config, and `further` names the modules after it."""
    names = ["Transformer", "Pooling", *further]
    modules = [
        {"path": f"{index}_{name}" if index else "", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(names)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)


def make_pooling_model(folder, model_type="bert", mode=None, **config):
    """Saves random weights with MiniLM's tokenizer, and returns transformers' model.

    Without a pooling mode it is a cross-encoder. Only ids below `SMALL_VOCAB` have embeddings.
    """
    torch.manual_seed(0)
    kind = AutoModel if mode else AutoModelForSequenceClassification
    model = kind.from_config(AutoConfig.for_model(model_type, num_labels=1, **_SHAPE | config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms start as ones and biases as zeros, which hides faults.
                parameter += 0.3 * torch.randn_like(parameter)
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(folder_of(MINILM) / name, folder / name)
    if mode:
        write_modules(folder, {"pooling_mode": mode})
    return model.eval()


@torch.no_grad()
def by_transformers(model, mode, tokens, second_start=None):
    """An input's embedding, or without a pooling mode its logit."""
    inputs = {"input_ids": torch.tensor(tokens)[None].long()}
    if second_start:
        inputs["token_type_ids"] = (torch.arange(len(tokens)) >= second_start)[None].long()
    if not mode:
        return model(**inputs).logits[0].numpy()
    rows = model(**inputs).last_hidden_state[0]
    pooled = {"cls": rows[0], "mean": rows.mean(0), "max": rows.amax(0), "lasttoken": rows[-1]}
    return pooled[mode].numpy()


def cosines(first, second):
    first, second = np.array(first), np.array(second)
    return (
        (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)
    )


class Pooler(Harness):
    """Steps its engine on this thread, so that inputs which are given together share steps."""

    def jobs(self, *prompts, **options):
        prompts = tuple(p if isinstance(p, RawPrompt) else RawPrompt(p) for p in prompts)
        request = Request(prompts=prompts, pooling=Pooling(task=self.model.jobs.task, **options))
        return [pending.job for pending in self.model.jobs.prepare(request)]

    def pool(self, *jobs):
        core, results = self.engine.core, [[] for _ in jobs]
        for context, job, events in zip(self.contexts, jobs, results, strict=False):
            core.begin(context, job, events.extend)
        while core.members:
            assert core.step()
        while core.outbox:
            observer, events = core.outbox.pop()
            observer(events)
        for [event] in results:
            if isinstance(event, Failed):
                raise event.error()
        return np.array([np.frombuffer(event.pooled, "<f4") for [event] in results])
