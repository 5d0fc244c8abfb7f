"""Learning rules. They do no I/O and do not know where they run."""
