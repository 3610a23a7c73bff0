"""How a model marks up its replies, learnt from its chat template."""
