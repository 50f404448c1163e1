"""Working out a step's memory and time in one process: a traced step, replayed."""
