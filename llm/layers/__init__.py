"""The blocks that models are made of.

A block is a frozen dataclass. It declares its weights and its state by holding them in its fields,
and its `forward` calls ops. It knows no back end and no family.
"""
