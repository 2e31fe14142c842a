"""The text of `--report`."""

from __future__ import annotations

import collections

from ..call.profiling import Caller
from ..tools.describe import COLUMNS, as_row
from ..tools.table import as_table
from .sampler import Sampler
from .survey import Model


def report_text(models: list[Model], summary: str, sampler: Sampler) -> str:
    timed, spent = sampler.timed_steps, sampler.stopwatch.spent
    waited: dict[Caller, float] = collections.defaultdict(float)
    in_ddp = 0.0
    for (group, caller), seconds in sampler.stopwatch.waited_so_far().items():
        waited[caller] += 0.0 if group is None else seconds
        in_ddp += seconds if group is None else 0.0

    def in_a_step(seconds: float) -> str:
        return f"{1000 * seconds / timed:.2f}"

    lines = [f"syncbn report of rank 0{f', at step {sampler.steps}' if sampler.steps else ''}", summary]
    for model in models:
        rows = [[*COLUMNS[:-1], *["waiting, ms", "computing, ms"] * bool(timed), COLUMNS[-1]]]
        for norm in model.norms:
            *cells, verdict = as_row(norm.description)
            if timed:
                own = norm.identity
                cells += ["-"] * 2 if own is None or own not in spent else map(in_a_step, (waited[own], spent[own]))
            rows.append([*cells, verdict])
        lines += ["", f"{model.name}:", as_table(rows)]
    lines += ["", _memory(models, sampler.most_spared)]
    if timed:
        lines.append(
            f"Time: a timed step took {in_a_step(sampler.timed_seconds)} ms (mean of {timed}). Its layers waited "
            f"for {in_a_step(sum(waited.values()))} ms, and computed on the host for "
            f"{in_a_step(sum(spent.values()))} ms."
            + (f" DDP's broadcast of buffers took {in_a_step(in_ddp)} ms." if in_ddp else "")
        )
        if others := sampler.other_steps:
            lines[-1] += f" The other steps took {1000 * sampler.other_seconds / others:.2f} ms."
    else:
        lines.append("Time: not measured, as that begins with the third step of a synchronised layer.")
    return "\n".join(lines) + "\n"


def _memory(models: list[Model], spared: int) -> str:
    fused = [norm for model in models for norm in model.norms if norm.is_fused]
    if not fused:
        return "Memory: nothing was spared, as no layer is fused. --fuse or --recompute may spare some."
    if all(norm.is_compiled for norm in fused):
        return "Memory: not measured, as the fused layers are in compiled graphs."
    text = f"Memory: fusing spared {spared / 1e6:.1f} MB of what a step keeps for its backward pass."
    if any(norm.is_compiled for norm in fused):
        return f"{text} That leaves out compiled graphs."
    return text if any(norm.description.recompute for norm in fused) else f"{text} --recompute may spare more."
