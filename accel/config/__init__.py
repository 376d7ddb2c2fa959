"""YAML configs: reading, merging, checking and building them."""
