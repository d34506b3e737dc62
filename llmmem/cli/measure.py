"""`llmmem measure`."""

import argparse
from functools import partial

from llmmem.cli import flags
from llmmem.cli.command import Command, print_json
from llmmem.cli.estimate import JOBS
from llmmem.plugins import plugins


def _add_arguments(job: str, parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_settings(parser, plugins().registry.settings_for(job))


def _run(job: str, arguments: argparse.Namespace) -> int:
    from llmmem.measure import measure
    from llmmem.report.estimate import measurement_report
    from llmmem.report.terminal import show

    result = measure(job, flags.model_of(arguments), flags.settings_of(arguments))
    if arguments.json:
        print_json(result.to_dict())
    else:
        show(measurement_report(result))
    return 0


_ABOUT = "run that step for real here, and compare it with the estimate"
COMMANDS = [Command(f"measure {job}", _ABOUT, partial(_run, job), partial(_add_arguments, job)) for job in JOBS]
