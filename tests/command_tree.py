"""The parsers of a command line, for tests that visit every command."""

import argparse


def commands_of(cli):
    """Each parser that a `_cli` module adds, by the words that lead to it, such as "ops check"."""
    root = argparse.ArgumentParser()
    cli.add_commands(root.add_subparsers())
    return dict(_below(root))


def _below(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield name, child
                yield from ((f"{name} {words}", inner) for words, inner in _below(child))
