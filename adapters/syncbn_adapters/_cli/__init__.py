"""The `syncbn` command. It loads a framework only once it knows what to do."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from syncbn_core.require import require
from syncbn_core.scope import Scope, check_scope

from .. import __version__
from .run import find_mistake, run_script


def _scope(text: str) -> Scope:
    try:
        return check_scope(int(text) if text.lstrip("-").isdigit() else text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _plot_path(text: str) -> Path:
    path = Path(text)
    if not path.parent.is_dir() or path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf, in a folder that exists")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="syncbn", description="Synchronised batch norm.")
    parser.add_argument("--version", action="version", version=f"syncbn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "run a script as Python would, with our layer in place of torch's, Horovod's or BytePS's SyncBatchNorm"
    usage = "syncbn run [-h] [--convert] [--fuse | --recompute] [--report] (script | -m module) [arguments ...]"
    run = commands.add_parser("run", help=about, description=about, usage=usage, allow_abbrev=False)
    for option, effect in {
        "convert": "also synchronise the plain batch norms of the model that the ranks train",
        "fuse": "join each layer with its activation, for less memory",
        "recompute": "as --fuse, and make each layer's output again in backward, for still less",
        "report": "at the end, print each layer's group, the memory spared and the time spent",
    }.items():
        run.add_argument(f"--{option}", dest="options", action="append_const", const=option, default=[], help=effect)
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module instead of a file")
    run.add_argument("script", nargs=argparse.PARSER, help="and its arguments")

    about = "train a small CNN on 4 ranks: unsynchronised, with node scope and with global scope"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--plot", type=_plot_path, default="syncbn-demo.png", help="where to save it (%(default)s)")

    about = "test this job's set-up; run it under torchrun, horovodrun or bpslaunch"
    check = commands.add_parser("check", help=about, description=about)
    check.add_argument("--scope", type=_scope, help="node, global or a group size (default: as the variables say)")

    about = "time our layer beside plain batch norm and the runtime's own, in about a minute; run it under a launcher"
    bench = commands.add_parser("bench", help=about, description=about)

    for command in (check, bench):
        command.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda where there is one")
    for command in (demo, check, bench):
        command.add_argument("--json", action="store_true", help="print only JSON")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # torch.distributed.launch and DeepSpeed put this before the arguments of whatever they start.
    from_launcher = [first for first in arguments[:1] if first.startswith(("--local-rank=", "--local_rank="))]
    options = _parser().parse_args(arguments[len(from_launcher) :])
    if options.command == "run":
        if mistake := find_mistake(options.script[0], options.is_module):
            print(f"syncbn run: {mistake}", file=sys.stderr)
            return 2  # as Python does
        target, *rest = options.script
        run_script([target, *from_launcher, *rest], options.is_module, frozenset(options.options))
    try:
        require("torch", "Install it with `pip install torch`.")
        if options.command == "demo":
            for module in ("sklearn", "matplotlib"):
                require(module, "Install syncbn with its `demo` extra, or `pip install scikit-learn matplotlib`.")
    except ImportError as error:
        print(f"syncbn {options.command}: {error}", file=sys.stderr)
        return 1
    if options.command == "demo":
        from .demo import run_demo

        return run_demo(options.plot, options.json)
    if options.command == "bench":
        from .bench import run_bench

        return run_bench(options.device, options.json)
    from .check import run_check

    return run_check(options.scope, options.device, options.json)
