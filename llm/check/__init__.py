"""What `hotslot check` measures: accuracy, batch invariance and speed."""
