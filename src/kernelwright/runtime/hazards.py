"""Reads a kernel's machine code for a race that verification would catch only by luck.

On sm_90, tensor cores read a left factor from registers some time after the instruction. Triton may
write the next one there too early (its issue 9433), which spoils a few tiles in some runs.
"""

import re

FACTOR_REGISTERS = 4
MOST_GROUPS = 16  # that are told apart; older ones count as one

_INSTRUCTION = re.compile(r"^(?:(\.L_\w+):|\s+/\*[0-9a-f]+\*/\s+(@\S+ )?\s*([^;]+?)\s*;)", re.M)
_PRODUCT = re.compile(r"[HIQ]GMMA\S* R\w+, (?:R(\d+),)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")
_JUMP = re.compile(r"BRA.*`\((\S+)\)")
_WRITE = re.compile(r"(?:((?:SHFL|LOP3|ATOM)\S*) P\w+,|(\S+)) R(\d+)")
_WIDTHS = {r"\.128|^LDSM.*\.4$": 4, r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$": 2, "": 1}
# The registers that unfinished products read: by group, oldest first. The last is still open.
Pending = tuple[frozenset[int], ...]


def may_race(ptx: str) -> bool:
    """Listing the machine code takes half a second, so only a read that outlasts a branch does."""
    between_waits = re.split(r"wgmma\.wait_group\S* 0;", ptx)
    reads = (re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", part) for part in between_waits)
    return any(read and re.search(r"\sbra\b", read.string[read.end() :]) for read in reads)


def _written(instruction: str) -> range:
    if not (found := _WRITE.match(instruction)):
        return range(0)
    name, first = found[1] or found[2], int(found[3])
    return range(first, first + next(n for form, n in _WIDTHS.items() if re.search(form, name)))


def _after(instruction: str, pending: Pending) -> Pending:
    if wait := _WAIT.match(instruction):
        return pending[-1 - int(wait[1], 0) :]
    if not (product := _PRODUCT.match(instruction)):
        return pending
    read = range(int(product[1]), int(product[1]) + FACTOR_REGISTERS) if product[1] else ()
    pending = *pending[:-1], pending[-1].union(read)
    if "gsb0" in instruction:  # it ends its group
        pending = *pending, frozenset()
    return (pending[0] | pending[1], *pending[2:]) if len(pending) > MOST_GROUPS else pending


def early_write(listing: str) -> str | None:
    """An instruction that overwrites a factor in use, on any path through nvdisasm's listing."""
    lines = _INSTRUCTION.findall(listing)
    places = {label: at for at, (label, _, _) in enumerate(lines) if label}
    waiting: list[tuple[int, Pending]] = [(0, (frozenset(),))]
    seen = set(waiting)
    while waiting:
        start, pending = waiting.pop()
        following = []
        for at in range(start, len(lines)):
            label, condition, instruction = lines[at]
            if label and at > start:
                following.append((at, pending))
                break
            if any(pending) and any(not p.isdisjoint(_written(instruction)) for p in pending):
                return str(instruction)
            pending = _after(instruction, pending)
            if jump := _JUMP.match(instruction):
                following.append((places[jump[1]], pending))
            if not condition and instruction.startswith(("EXIT", "BRA `")):
                break
        waiting += {*following} - seen
        seen.update(following)
    return None
