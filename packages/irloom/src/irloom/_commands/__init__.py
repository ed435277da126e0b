"""The subcommands of `irloom`, one a module."""
