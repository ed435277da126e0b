"""What the commands and the reports need of a session."""
