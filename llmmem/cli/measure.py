"""`llmmem measure`."""

import argparse
from functools import partial

from llmmem.cli import flags
from llmmem.cli.command import Command, print_json
from llmmem.cli.estimate import JOBS, add_job, job_of
from llmmem.job import naming_files


def _run(job: str, arguments: argparse.Namespace) -> int:
    from llmmem.measure import measure
    from llmmem.report.estimate import measurement_report
    from llmmem.report.terminal import show

    asked = job_of(job, arguments)
    with naming_files(asked.merged):
        result = measure(job, asked.model, asked.merged.given if asked.merged else flags.settings_of(arguments))
    result.assumptions[:0] = asked.notes
    if arguments.json:
        print_json(result.to_dict())
    else:
        show(measurement_report(result))
    return 0


_ABOUT = "run that step for real here, and compare it with the estimate"
COMMANDS = [Command(f"measure {job}", _ABOUT, partial(_run, job), partial(add_job, job)) for job in JOBS]
