"""Two accelerators and a strategy that plug into accel through entry points."""
