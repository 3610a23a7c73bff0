"""LoRA adapters as PEFT saves them, and what they add to a model's matrices."""
