"""What sentence-transformers gives, in fp32, for a JSON file of models, texts and a query."""

import json
import sys
from pathlib import Path

from sentence_transformers import CrossEncoder, SentenceTransformer

asked = json.loads(Path(sys.argv[1]).read_text())
options = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}
results = {
    name: SentenceTransformer(folder, **options).encode(asked["texts"], batch_size=1).tolist()
    for name, folder in asked["embedders"].items()
}
pairs = [(asked["query"], text) for text in asked["texts"]]
results["scores"] = CrossEncoder(asked["reranker"], **options).predict(pairs).tolist()
print(json.dumps(results))
