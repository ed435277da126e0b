"""The text of a generated project's files."""
