"""Reads a kernel's machine code for compilers' faults that verification would catch only by luck.

On sm_90, tensor cores read a left factor from registers some time after the instruction. Triton may
write the next one there too early (its issue 9433), which spoils a few tiles in some runs. And
ptxas 12.8 may drop the move that puts a factor's address into a uniform register. The product then
reads wherever the last kernel's leftovers point.
"""

import re
from typing import Any

from kernelwright.base.errors import KernelwrightError
from kernelwright.runtime.assembler import soundly_assembled
from kernelwright.runtime.build import machine_code

FACTOR_REGISTERS = 4
MOST_GROUPS = 16  # that are told apart; older ones count as one

_INSTRUCTION = re.compile(r"^(?:(\.L_\w+):|\s+/\*[0-9a-f]+\*/\s+(@\S+ )?\s*([^;]+?)\s*;)", re.M)
_PRODUCT = re.compile(r"[HIQ]GMMA\S* R\w+, (?:R(\d+),)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")
_JUMP = re.compile(r"BRA.*`\((\S+)\)")
_WRITE = re.compile(r"(?:((?:SHFL|LOP3|ATOM)\S*) P\w+,|(\S+)) R(\d+)")
_UNIFORM_WRITE = re.compile(r"((?:U|S2UR|R2UR|VOTEU|REDUX|SYNCS)\S*) (?:U?P\w+, )?UR(\d+)")
_WIDTHS = {r"\.128|^LDSM.*\.4$": 4, r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$": 2, "": 1}
# The registers that unfinished products read: by group, oldest first. The last is still open.
Pending = tuple[frozenset[int], ...]


def hazard_in(compiled: Any) -> str | None:
    """Listing the machine code takes half a second, so the PTX first says whether to."""
    ptx = compiled.asm["ptx"]
    # LLVM packs small indices in pairs, and ptxas 12.8 has dropped the constant of such a sum.
    if re.search(r"\.[su]16x2\b", ptx):
        return "adds pairs of 16-bit integers, which ptxas can get wrong"
    races, drops = may_race(ptx), may_drop_moves(ptx)
    listing = machine_code(compiled) if races or drops else ""
    if races and (write := early_write(listing)):
        return f"overwrites a factor that tensor cores may be reading: {write}"
    if drops and (read := unset_read(listing)):
        return f"reads a register that ptxas 12.8 has left unset: {read}"
    return None


def refused_if_miscompiled(kernel: Any) -> Any:
    """For a Triton kernel with products that no search verifies, if no later ptxas can be had."""
    compile_anew = getattr(soundly_assembled(kernel), "_do_compile", None)  # unless interpreted

    def compile_and_check(*args: Any, **keywords: Any) -> Any:
        assert compile_anew
        compiled = compile_anew(*args, **keywords)
        if may_drop_moves(compiled.asm.get("ptx", "")) and unset_read(machine_code(compiled)):
            kernel.device_caches.clear()  # or the next call would launch it
            raise KernelwrightError(
                f"ptxas 12.8 has miscompiled {compiled.name} for these sizes: upgrade Triton, or "
                "set TRITON_PTXAS_PATH to the ptxas of CUDA 12.9 or later"
            )
        return compiled

    kernel._do_compile = compile_and_check
    return kernel


def may_drop_moves(ptx: str) -> bool:
    """Triton writes the newest PTX that its assembler takes, and 12.9 brought version 8.8."""
    return "wgmma.mma_async" in ptx and bool(re.search(r"^\.version 8\.[0-7]$", ptx, re.M))


def unset_read(listing: str) -> str | None:
    """An instruction that reads a uniform register which none above it has written."""
    written: set[int] = set()
    for _, _, instruction in _INSTRUCTION.findall(listing):
        write = _UNIFORM_WRITE.match(instruction)
        read = {int(n) for n in re.findall(r"UR(\d+)", instruction[write.end() if write else 0 :])}
        if product := _PRODUCT.match(instruction):  # two descriptors, or only the right factor's
            read = {first + at for first in read for at in range(2 * bool(product[1]), 4)}
        if not read <= written:
            return str(instruction)
        if write:
            written.update(_registers(write[1], int(write[2])))
    return None


def may_race(ptx: str) -> bool:
    """Whether a product's read of registers outlasts a branch."""
    between_waits = re.split(r"wgmma\.wait_group\S* 0;", ptx)
    reads = (re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", part) for part in between_waits)
    return any(read and re.search(r"\sbra\b", read.string[read.end() :]) for read in reads)


def _written(instruction: str) -> range:
    if not (found := _WRITE.match(instruction)):
        return range(0)
    return _registers(found[1] or found[2], int(found[3]))


def _registers(name: str, first: int) -> range:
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
