"""The stages of the `voice` command."""
