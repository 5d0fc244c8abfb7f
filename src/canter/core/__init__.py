"""Records, protocols, settings, seeds, schedules and errors. Nothing here needs JAX."""
