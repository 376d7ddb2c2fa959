"""`accel estimate`: a config's training step on tensors that have shapes and no values. Nothing here is public."""
