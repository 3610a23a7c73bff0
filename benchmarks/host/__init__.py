"""What HTTP, scheduling and detokenizing cost, when the model costs nothing."""
