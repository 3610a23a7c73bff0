"""The model: text in and out, scheduling, graphs and back ends."""
