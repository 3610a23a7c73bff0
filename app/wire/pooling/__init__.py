"""The wire formats of embeddings, reranking and scores."""
