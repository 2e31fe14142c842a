"""What `syncbn run` says about a script: its first line, and `--report`."""
