"""On the `PYTHONPATH` of the processes that a program starts after `replace_lightning`."""
