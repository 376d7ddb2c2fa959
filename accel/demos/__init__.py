"""The models and data behind the shipped configs."""
