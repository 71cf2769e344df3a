"""Fitting a kernel to a GPU that binds few buffers at once.

Fusion keeps to that limit, but attention or a custom kernel may need more by itself. Then some
buffers of one type are copied end to end into one, and back if the kernel writes them.
"""

from collections.abc import Callable
from itertools import accumulate

from pullback._codegen.gpu.dispatch import Dispatch
from pullback._ir.loop_ops import LOAD, STORE, Access
from pullback._ir.sizes import Dim, size_hint
from pullback._loops.ir import Buffer, Nest


def fit_bindings(
    dispatch: Dispatch, most: int, schedule: Callable[[Nest], list[Dispatch]]
) -> list[Dispatch]:
    nest, before, after = dispatch.nest, list[Dispatch](), list[Dispatch]()
    moved: dict[Buffer, tuple[Buffer, Dim]] = {}
    for group in _choose_groups(dispatch, most):
        *starts, size = accumulate((buffer.size for buffer in group), initial=0)
        pack = Buffer(size, group[0].dtype)
        for buffer, start in zip(group, starts, strict=True):
            moved[buffer] = pack, start
            ends = [Access(buffer, 0, (1,)), Access(pack, start, (1,))]
            before += schedule(_copy(nest, buffer, *ends))
            after += schedule(_copy(nest, buffer, *ends[::-1])) if buffer in nest.writes else []
    dynamics = [
        x._replace(base=moved[x.base][0], offset=x.offset + moved[x.base][1])
        if x.base in moved
        else x
        for x in dispatch.dynamics
    ]
    return [*before, dispatch._replace(dynamics=dynamics), *after]


def _choose_groups(dispatch: Dispatch, most: int) -> list[list[Buffer]]:
    """Again and again, the two of one type that are cheapest to copy become one."""
    groups, written = [[buffer] for buffer in dispatch.buffers()], dispatch.nest.writes

    def cost(group: list[Buffer]) -> int:
        return 0 if group[1:] else size_hint(group[0].size) * (1 + (group[0] in written))

    while len(groups) > most:
        groups.sort(key=cost)
        latest: dict[object, list[Buffer]] = {}
        pairs = ((latest.setdefault(group[0].dtype, group), group) for group in groups)
        if (pair := next((pair for pair in pairs if pair[0] is not pair[1]), None)) is None:
            break  # all their types differ, which the device reports
        groups.remove(pair[1])
        pair[0].extend(pair[1])
    return [group for group in groups if group[1:]]


def _copy(origin: Nest, buffer: Buffer, source: Access, target: Access) -> Nest:
    nest = Nest([buffer.size], [False])
    nest.add(STORE, buffer.dtype, [nest.add(LOAD, buffer.dtype, (), source)], target)
    nest.sources |= origin.sources
    return nest
