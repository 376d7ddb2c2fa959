"""What `accel show` reads and draws: checkpoints, the logs of runs, and their curves."""
