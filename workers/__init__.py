"""The processes: `serve`, `worker`, the local stack, and the command line that launches them."""
