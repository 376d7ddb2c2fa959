"""The loops that the Trainer runs. Private."""
