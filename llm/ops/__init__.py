"""Each op's definition in torch: the oracle in tests, and the fallback on cards.

Activations have a row for each token, chunk after chunk. Blocks treat them as opaque, because the
`cpu` back end passes its own buffers instead of tensors. An op with an `onto` argument returns
`onto` plus its result, and may overwrite `onto`.
"""
