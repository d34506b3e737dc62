"""`llmmem train` and `llmmem infer`."""

import argparse
from functools import partial
from typing import Any

from llmmem.cli import flags
from llmmem.cli.command import Command, print_json
from llmmem.engine import estimate
from llmmem.errors import InputError
from llmmem.job import Job, make_job, naming_files
from llmmem.plugins import plugins
from llmmem.settings import CardSettings

DOES_NOT_FIT = 3


def add_job(job: str, parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    about = "a framework's config, or a model's; repeatable. Flags win over files, and later files over earlier"
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help=about)
    flags.add_settings(parser, plugins().registry.settings_for(job))


def values_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"config": arguments.config} | flags.settings_of(arguments)


def job_of(job: str, arguments: argparse.Namespace) -> Job:
    return make_job(job, flags.model_of(arguments), values_of(arguments))


def _add_arguments(job: str, parser: argparse.ArgumentParser) -> None:
    add_job(job, parser)
    parser.add_argument("--check", action="store_true", help="exit with 3 unless the verdict is `fits`")
    if job == "train":
        parser.add_argument("--layers", action="store_true", help="list the activations that each module keeps")


def _run(job: str, arguments: argparse.Namespace) -> int:
    from llmmem.report.estimate import estimate_report
    from llmmem.report.terminal import show

    asked = job_of(job, arguments)
    card = asked.settings[CardSettings]
    if arguments.check and not card.gpu_memory and (card.gpu or "cpu").lower() == "cpu":
        raise InputError("--check needs a card to check against: give --gpu or --gpu_memory.")
    with naming_files(asked.merged):
        result = estimate(asked)
    if arguments.json:
        print_json(result.to_dict())
    else:
        show(estimate_report(result, getattr(arguments, "layers", False)))
    return DOES_NOT_FIT if arguments.check and result.verdict != "fits" else 0


JOBS = {
    "train": "the memory that a training step takes, and whether it fits",
    "infer": "the memory that running or serving a model takes",
}
COMMANDS = [Command(job, about, partial(_run, job), partial(_add_arguments, job)) for job, about in JOBS.items()]
