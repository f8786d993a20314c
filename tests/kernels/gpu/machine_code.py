"""Reads NVIDIA's machine code, for the faults that only the assembler can add."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton


class Instruction(NamedTuple):
    name: str  # with its modifiers: "LDS.128"
    operands: list[str]
    conditional: bool

    @property
    def target(self):
        return int(self.operands[-1], 16) if self.name.startswith("BRA") else None

    @property
    def written(self):
        """The numbers of the registers that get its result."""
        first = next((each for each in self.operands[:2] if not re.fullmatch(r"U?P\w", each)), "")
        if (
            not re.fullmatch(r"R\d+", first)
            or "SETP" in self.name
            or self.name.startswith(("R2P", "HGMMA"))
        ):
            return set()
        count = (
            4
            if re.search(r"\.128|^LDSM.*\.4", self.name)
            else 2
            if re.search(r"\.64|WIDE|^LDSM.*\.2", self.name)
            else 1
        )
        return set(range(int(first[1:]), int(first[1:]) + count))


def dump(cubin, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True)


def disassemble(cubin):
    return parse(dump(cubin, "-sass"))


def spilled_bytes(cubin):
    return int(re.search(r"STACK:(\d+)", dump(cubin, "-res-usage"))[1])


def parse(listing):
    """The instructions, by address."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+) ?(.*?) ?;", listing)
    return {
        int(address, 16): Instruction(
            name, operands.split(", "), bool(guard) or name == "BRA.DIV" or "P" in operands
        )
        for address, guard, name, operands in lines
    }


def overwritten_operands(code):
    """The addresses at which, on some path, a register is written while an unfinished wgmma may still read it."""
    found, seen, paths = set(), set(), [(0, (), frozenset())]
    while paths:
        if (state := paths.pop()) in seen or state[0] not in code:
            continue
        seen.add(state)
        address, groups, open_group = state
        instruction = code[address]
        if instruction.name.startswith("HGMMA"):
            if left := re.fullmatch(r"R(\d+)(\.reuse)?", instruction.operands[1]):
                open_group |= frozenset(range(int(left[1]), int(left[1]) + 4))
            if instruction.operands[-1] == "gsb0":
                groups, open_group = (open_group, *groups)[:16], frozenset()
        elif instruction.name == "WARPGROUP.DEPBAR.LE":
            groups = groups[: int(instruction.operands[1], 16)]
        elif instruction.written & open_group.union(*groups):
            found.add(address)
        if instruction.target is not None:
            paths.append((instruction.target, groups, open_group))
        if instruction.conditional or not instruction.name.startswith(("BRA", "EXIT")):
            paths.append((address + 16, groups, open_group))
    return sorted(found)


def product_loop(code):
    """The instructions of the longest loop that uses the tensor cores and holds no other."""
    spans = [
        (each.target, end)
        for end, each in code.items()
        if each.target is not None and each.target < end
    ]
    inner = [
        (start, end)
        for start, end in spans
        if not any(start <= other < last < end for other, last in spans)
    ]
    loops = [[code[address] for address in range(start, end + 16, 16)] for start, end in inner]
    return max((loop for loop in loops if any("MMA" in each.name for each in loop)), key=len)


def copy_sizes(instructions):
    """The bytes that a thread moves in each asynchronous copy to shared memory."""
    names = [each.name for each in instructions if each.name.startswith("LDGSTS")]
    return [16 if ".128" in name else 8 if ".64" in name else 4 for name in names]


def before_the_wait(code):
    """The names of the instructions that some path reaches before griddepcontrol.wait."""
    seen, paths = set(), [0]
    while paths:
        if (address := paths.pop()) in seen or address not in code:
            continue
        instruction = code[address]
        if instruction.name == "ACQBULK" and not instruction.conditional:
            continue
        seen.add(address)
        if instruction.target is not None:
            paths.append(instruction.target)
        if instruction.conditional or not instruction.name.startswith(("BRA", "EXIT")):
            paths.append(address + 16)
    return [code[address].name for address in sorted(seen)]


def early_vector_loads(code):
    return sum(name.startswith("LDG") and ".128" in name for name in before_the_wait(code))


def barriers(code):
    return sum(each.name.split(".")[0] == "BAR" for each in code.values())
