"""The subcommands of `irloom`, a module for each, and what they share."""
