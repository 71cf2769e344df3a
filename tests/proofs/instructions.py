"""What LLVM text without branches computes, by the LLVM Language Reference, as a Z3 term."""

import operator
import re
import struct

import z3
from integers import bit, resized

FLOATS = {"float": z3.Float32(), "double": z3.Float64()}
EVEN = z3.RNE()
PLAIN = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "sdiv": operator.truediv,
    "udiv": z3.UDiv,
    "srem": z3.SRem,
    "urem": z3.URem,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "ashr": operator.rshift,
    "lshr": z3.LShR,
    "fadd": lambda x, y: z3.fpAdd(EVEN, x, y),
    "fsub": lambda x, y: z3.fpSub(EVEN, x, y),
    "select": lambda test, x, y: z3.If(test == 1, x, y),
    "freeze": lambda x: x,
    "@llvm.fabs": z3.fpAbs,
}
COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "slt": operator.lt,
    "sle": operator.le,
    "ult": z3.ULT,
    "ule": z3.ULE,
    "oeq": z3.fpEQ,
    "une": z3.fpNEQ,
    "olt": z3.fpLT,
    "ole": z3.fpLEQ,
}
OPERAND = re.compile(r"(?:(i\d+|float|double) )?(%\w+|0x\w+|true|false|(?<![\w.])-?\d+)")


def sort_of(type_):
    return FLOATS[type_] if type_ in FLOATS else z3.BitVecSort(int(type_[1:]))


class Run:
    """A function's `result`. `safe` holds if no step traps or is poison, and `facts` always."""

    def __init__(self, text, arguments):
        self.values = {f"%p{i}": x for i, x in enumerate(arguments)}
        self.safe, self.facts = [], []
        for line in text.split("entry:\n")[1].splitlines():
            if line.startswith("ret "):
                (self.result,) = self._operands(line)
                return
            name, instruction = line.split(" = ")
            self.values[name] = self._step(instruction)

    def _operands(self, text):
        sort = None
        for type_, word in OPERAND.findall(text):
            sort = sort_of(type_) if type_ else sort
            if word.startswith("%"):
                yield self.values[word]
            elif word.startswith("0x"):
                number = struct.unpack(">d", bytes.fromhex(word[2:]))[0]
                yield z3.simplify(z3.fpFPToFP(EVEN, z3.FPVal(number, FLOATS["double"]), sort))
            else:
                yield z3.BitVecVal(int({"true": 1, "false": 0}.get(word, word)), sort)

    def _step(self, instruction):
        words, operands = instruction.split(), list(self._operands(instruction))
        opcode = words[2].rsplit(".", 1)[0] if words[0] == "call" else words[0]
        if opcode in ("icmp", "fcmp"):
            return bit(COMPARISONS[words[1]](*operands))
        if words[-2] == "to":
            return self._converted(opcode, *operands, sort_of(words[-1]))
        x, y = operands[0], operands[-1]
        if opcode in ("sdiv", "srem", "udiv", "urem"):
            overflows = opcode[0] == "s" and z3.And(x == 1 << x.size() - 1, y == -1)
            self.safe += [y != 0, z3.Not(overflows)]
        if opcode in ("shl", "ashr", "lshr"):
            self.safe.append(z3.ULT(y, x.size()))
        return PLAIN[opcode](*operands)

    def _converted(self, opcode, x, sort):
        if opcode in ("sext", "zext", "trunc"):
            return resized(x, opcode == "sext", sort.size())
        if opcode in ("fptosi", "fptoui"):  # out of range, Z3 too allows any result
            return (z3.fpToSBV if opcode == "fptosi" else z3.fpToUBV)(z3.RTZ(), x, sort)
        assert opcode == "bitcast", opcode
        if z3.is_fp(x):  # a NaN has any of its patterns
            bits = z3.FreshConst(sort)
            self.facts.append(z3.fpBVToFP(bits, x.sort()) == x)
            return x.arg(0) if x.decl().name() == "to_fp" and x.num_args() == 1 else bits
        return z3.fpBVToFP(x, sort) if z3.is_fp_sort(sort) else x
