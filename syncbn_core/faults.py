"""The check of gathered headers, in words."""

from __future__ import annotations

from collections.abc import Sequence

from .errors import Advice, list_ranks
from .message import FUNCTION_PREFIXES, MOMENTS_PREFIX, Direction, Header


def find_fault(headers: Sequence[Header | None], ranks: Sequence[int], advice: Advice) -> str | None:
    """What is wrong with the headers that these ranks sent, in the same words on each of them; None if nothing."""
    senders: dict[object, tuple[Header | None, list[int]]] = {}
    for header, rank in zip(headers, ranks):
        senders.setdefault(header and header.checked, (header, []))[1].append(rank)
    if len(senders) == 1 and None not in senders:
        return None
    known = [header for header, _ in senders.values() if header is not None]
    first, *others = (f"{_contrast(header, known)} on {list_ranks(who)}" for header, who in senders.values())
    return f"{first} met {' and '.join(others)}. {_remedy(known, advice)}"


def _differ(headers: Sequence[Header], field: str) -> bool:
    return len({getattr(header, field) for header in headers}) > 1


def _contrast(header: Header | None, known: Sequence[Header]) -> str:
    """The header in words, with whatever else sets it apart from the others."""
    if header is None:
        return "a collective that is not a batch norm's"
    text = str(header)
    shows_its_shape = header.direction is Direction.ALLGATHER or header.label.startswith(FUNCTION_PREFIXES)
    if not shows_its_shape and _differ(known, "width"):
        text += f" with {header.width} channels"
    if not _differ(known, "digest") and _differ(known, "ordinal"):
        text += f", number {header.ordinal} in order of first use,"
    elif not _differ(known, "direction") and _differ(known, "needs_grad"):
        text += " whose input requires grad" if header.needs_grad else " whose input does not require grad"
    elif not _differ(known, "digest") and not _differ(known, "direction") and _differ(known, "age"):
        text += f" of the call {header.age} before its latest" if header.age else " of its latest call"
    return text


def _remedy(known: Sequence[Header], advice: Advice) -> str:
    if known and all(header.direction is Direction.ALLGATHER for header in known):
        if _differ(known, "needs_grad") and not _differ(known, "digest"):
            return "Only some ranks would join the backward pass. If it needs no gradient, gather its .detach()."
        return "Every rank of a group must gather the same name, shape and dtype, in the same order."
    if _differ(known, "direction"):
        skipped = "If one rank skips a backward pass, all must: scale its loss by zero instead."
        return advice.with_order(skipped, advice.other_layers, advice.other_steps)
    if _differ(known, "digest") and all(header.label.startswith(MOMENTS_PREFIX) for header in known):
        return "Every rank of a group must give moments the same name and remaining shape, in the same order."
    if _differ(known, "digest") and not _differ(known, "width") and _may_be_one_layer(known):
        return advice.with_order(advice.other_layers, advice.one_layer)
    if _differ(known, "digest") or _differ(known, "width") or len(known) < 2:
        return advice.with_order(advice.other_layers)
    if _differ(known, "ordinal"):
        return f"These are different layers, of two models perhaps. {advice.keep_order} {advice.restore_in_place}"
    if _differ(known, "age"):
        return "These belong to different calls of one layer. Every rank must run its backward passes in one order."
    return f"Only some ranks would join the backward pass. {advice.same_gradients}"


def _may_be_one_layer(known: Sequence[Header]) -> bool:
    """Its name depends on the module through which a rank has reached it."""
    names = sorted((f".{header.label}" for header in known if header.digest), key=len)
    return any(header.site for header in known) and all(names[-1].endswith(name) for name in names)


def find_label_mismatch(headers: Sequence[Header], ranks: Sequence[int], advice: Advice) -> str | None:
    """A warning about headers that pass the check but hint at different layers; None if they do not."""
    for header, rank in zip(headers, ranks):
        is_from_elsewhere = header.site and headers[0].site and header.site != headers[0].site
        if header.label != headers[0].label or is_from_elsewhere:
            return (
                f"{headers[0]} on rank {ranks[0]} was pooled with {header} on rank {rank}"
                f"{', which another line built' if is_from_elsewhere else ''}. If they are not the same layer, the "
                f"statistics are wrong. {advice.name_layers}"
            )
    return None
