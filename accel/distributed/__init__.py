"""Starting the ranks, what they exchange, and ending them together."""
