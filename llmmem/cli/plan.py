from llmmem.cli.command import Command

COMMANDS: list[Command] = []
