"""The Plan, precision, optimizers and the training step. Nothing here knows the Trainer or the Module."""
