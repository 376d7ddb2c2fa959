"""The shipped YAML configs."""
