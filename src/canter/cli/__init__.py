"""The `canter` command."""
