"""Stand-ins for cuBLAS, cuSOLVER and cuFFT, written with SciPy from NVIDIA's documentation.

They are called through ctypes, check what NVIDIA says an argument must be, and put their work on
the stream. Their parameters have the names that the headers give them, which a test holds them to.
"""

import ctypes
import functools
import itertools
import math
import re
import traceback
from collections import Counter
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import scipy.linalg

from pullback._runtime.cuda.libraries import KINDS, PROTOTYPES, LibraryEnum

TYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16", 14: ml_dtypes.bfloat16}
LETTERS = {"S": 0, "D": 1, "C": 4, "Z": 5}
WORKSPACE = 1000
calls, objects, _work, _numbers = Counter(), {}, {}, itertools.count(1)


def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _array(address, count, dtype, on_gpu=True):
    size = count * np.dtype(dtype).itemsize
    assert address % np.dtype(dtype).itemsize == 0
    assert (
        not on_gpu
        or _driver().shim_is_allocated(ctypes.c_size_t(address), ctypes.c_size_t(size)) & 1
    )
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


def _give(address, value, dtype="u8"):
    _array(address, 1, dtype, on_gpu=False)[0] = value


def _matrix(address, code, rows, columns, leading):
    assert 0 < rows <= leading and columns > 0
    flat = _array(address, leading * (columns - 1) + rows, TYPES[code])
    steps = flat.itemsize, flat.itemsize * leading
    return np.lib.stride_tricks.as_strided(flat, (rows, columns), steps)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run(number):
    try:
        with np.errstate(all="ignore"):
            _work[number]()
    except BaseException:
        traceback.print_exc()
        _driver().shim_fail()


def _queue(handle):
    def put(work):
        _work[number := next(_numbers)] = work
        stream = ctypes.c_void_p(objects[handle].stream)
        assert not _driver().cuLaunchHostFunc(stream, _run, ctypes.c_void_p(number))

    return put


def _lapack(name, a):
    return scipy.linalg.get_lapack_funcs(name, dtype=a.dtype)


def _create(address, dtype="u8"):
    objects[number := next(_numbers)] = SimpleNamespace(stream=None, math=0, workspace=None)
    _give(address, number, dtype)


def create(handle):
    _create(handle)


def createparams(params):
    _create(params)


def setstream(handle, streamid):
    objects[handle].stream, objects[handle].workspace = streamid, None


def setworkspace(handle, workspace, workspacesizeinbytes):
    assert workspace % 256 == 0
    objects[handle].workspace = _array(workspace, workspacesizeinbytes, "u1")


def setmathmode(handle, mode):
    objects[handle].math = mode


def gemmstridedbatchedex(
    handle, transa, transb, m, n, k, alpha, a, atype, lda, stridea, b, btype, ldb, strideb,
    beta, c, ctype, ldc, stridec, batchcount, computetype, algo,
):  # fmt: skip
    single = {(0, 0), (4, 4)}
    allowed = {68: single | {(2, 2), (2, 0), (14, 14), (14, 0)}, 77: single, 70: {(1, 1), (5, 5)}}
    assert atype == btype and (atype, ctype) in allowed[computetype] and algo == -1
    assert objects[handle].math == 16 and objects[handle].workspace is not None
    assert min(stridea, strideb) >= 0 and (batchcount == 1 or stridec > 0)
    wide = np.promote_types(np.float32, TYPES[0 if atype == 14 else atype])
    assert [_array(x, 1, wide, on_gpu=False)[0] for x in (alpha, beta)] == [1, 0]

    def stack(address, code, operation, rows, columns, leading, stride):
        step, shape = (
            stride * np.dtype(TYPES[code]).itemsize,
            [(rows, columns), (columns, rows)][operation],
        )
        each = (_matrix(address + at * step, code, *shape, leading) for at in range(batchcount))
        return [x.T if operation else x for x in each]

    def taken(x):
        x = np.ascontiguousarray(x, wide)
        return (x.view("u4") + 0x1000 >> 13 << 13).view(wide) if computetype == 77 else x

    xs, ys = (
        stack(a, atype, transa, m, k, lda, stridea),
        stack(b, btype, transb, k, n, ldb, strideb),
    )
    zs = stack(c, ctype, 0, m, n, ldc, stridec)
    assert not any(np.may_share_memory(zs[0], x[0]) for x in (xs, ys))

    @_queue(handle)
    def work():
        for x, y, z in zip(xs, ys, zs, strict=True):
            z[...] = taken(x) @ taken(y)


def _trsm(code, side, uplo, trans, diag, m, n, alpha, lda, ldb):
    factor, order = _array(alpha, 1, TYPES[code], on_gpu=False)[0], n if side else m

    def solve(a, b):
        a, b = _matrix(a, code, order, order, lda), _matrix(b, code, m, n, ldb)
        blas = scipy.linalg.get_blas_funcs("trsm", dtype=a.dtype)
        b[...] = blas(factor, a, b, side=side, lower=uplo == 0, trans_a=trans, diag=diag)

    return solve


def trsm(code, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb):
    solve = _trsm(code, side, uplo, trans, diag, m, n, alpha, lda, ldb)
    _queue(handle)(lambda: solve(a, b))


def _pointers(address, count):
    return _array(address, count, "u8").tolist()


def trsmbatched(code, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb, batchcount):
    solve = _trsm(code, side, uplo, trans, diag, m, n, alpha, lda, ldb)
    _queue(handle)(lambda: list(map(solve, _pointers(a, batchcount), _pointers(b, batchcount))))


def _getrf(a, pivots):
    a[...], from_zero, info = _lapack("getrf", a)(a)
    pivots[...] = from_zero + 1
    return info


def getrfbatched(code, handle, n, a, lda, p, info, batchsize):
    pivots, infos = _array(p, n * batchsize, "i4").reshape(-1, n), _array(info, batchsize, "i4")

    @_queue(handle)
    def work():
        for at, x in enumerate(_pointers(a, batchsize)):
            infos[at] = _getrf(_matrix(x, code, n, n, lda), pivots[at])


def _potrf(a, uplo):
    """The other triangle may be used as workspace."""
    factor, info = _lapack("potrf", a)(a, lower=uplo == 0)
    a[...] = np.where(np.tri(len(a)) if uplo == 0 else np.tri(len(a)).T, factor, np.nan)
    return info


def potrfbatched(code, handle, uplo, n, aarray, lda, infoarray, batchsize):
    @_queue(handle)
    def work():
        matrices = (_matrix(x, code, n, n, lda) for x in _pointers(aarray, batchsize))
        _array(infoarray, batchsize, "i4")[...] = [_potrf(x, uplo) for x in matrices]


def gqr(code, handle, m, n, k, a, lda, tau, work, lwork, info):
    assert m >= n >= k and lwork >= WORKSPACE
    x, space = _matrix(a, code, m, n, lda), _array(work, lwork, TYPES[code])

    @_queue(handle)
    def run():
        space[...] = np.nan
        routine = _lapack("ungqr" if code > 1 else "orgqr", x)
        x[...], _, _array(info, 1, "i4")[0] = routine(x, _array(tau, k, x.dtype))


def buffersize(name, *arguments):
    if name.endswith("gqr"):
        return _give(arguments[-1], WORKSPACE, "i4")
    _give(arguments[-2], WORKSPACE)
    _give(arguments[-1], WORKSPACE)


# Each of the 64-bit interface gives its work, which gives `info`. `_general` does the rest.
def xpotrf(uplo, n, datatypea, a, lda, computetype):
    assert computetype == datatypea
    return lambda: _potrf(_matrix(a, datatypea, n, n, lda), uplo)


def xgetrf(m, n, datatypea, a, lda, ipiv, computetype):
    assert computetype == datatypea
    return lambda: _getrf(_matrix(a, datatypea, m, n, lda), _array(ipiv, min(m, n), "i8"))


def xgeqrf(m, n, datatypea, a, lda, datatypetau, tau, computetype):
    assert computetype == datatypea == datatypetau
    x = _matrix(a, datatypea, m, n, lda)

    def work():
        x[...], _array(tau, min(m, n), x.dtype)[...], _, info = _lapack("geqrf", x)(x)
        return info

    return work


def xgesvd(
    jobu, jobvt, m, n, datatypea, a, lda, datatypes, s, datatypeu, u, ldu, datatypevt, vt, ldvt,
    computetype,
):  # fmt: skip
    assert m >= n and jobu == jobvt and chr(jobu) in "ASN" and ldu >= m and ldvt >= n
    assert computetype == datatypea == datatypeu == datatypevt and datatypes == datatypea % 4
    x, job = _matrix(a, datatypea, m, n, lda), chr(jobu)

    def work():
        assert np.isfinite(x).all()
        left, values, right, info = _lapack("gesvd", x)(x, job != "N", job == "A")
        x[...], _array(s, n, TYPES[datatypes])[...] = np.nan, values
        if job != "N":
            _matrix(u, datatypeu, *left.shape, ldu)[...] = left
            _matrix(vt, datatypevt, n, n, ldvt)[...] = right
        return info

    return work


def xsyevd(jobz, uplo, n, datatypea, a, lda, datatypew, w, computetype):
    assert computetype == datatypea and datatypew == datatypea % 4
    x = _matrix(a, datatypea, n, n, lda)

    def work():
        assert np.isfinite(x).all()
        values, vectors, info = _lapack("heevd" if datatypea > 1 else "syevd", x)(
            x, jobz, uplo == 0
        )
        x[...], _array(w, n, TYPES[datatypew])[...] = vectors if jobz else np.nan, values
        return info

    return work


def xgeev(
    jobvl, jobvr, n, datatypea, a, lda, datatypew, w, datatypevl, vl, ldvl, datatypevr, vr, ldvr,
    computetype,
):  # fmt: skip
    assert (jobvl, jobvr) == (0, 1) and ldvl >= 1 and datatypew == datatypea | 4
    assert computetype == datatypea == datatypevl == datatypevr
    x = _matrix(a, datatypea, n, n, lda)

    def work():
        assert np.isfinite(x).all()
        *parts, _, _matrix(vr, datatypevr, n, n, ldvr)[...], info = _lapack("geev", x)(x, False)
        x[...] = np.nan
        _array(w, n, TYPES[datatypew])[...] = parts[0] + 1j * parts[1] if parts[1:] else parts[0]
        return info

    return work


def _general(routine, handle, params, *arguments):
    *own, there, there_bytes, here, here_bytes, info = arguments
    assert params in objects and min(there_bytes, here_bytes) >= WORKSPACE
    work = routine(*own)

    @_queue(handle)
    def run():
        _array(there, there_bytes, "u1")[...] = _array(here, here_bytes, "u1", False)[...] = 0xFF
        _array(info, 1, "i4")[0] = work()


def cufft_create(handle):
    _create(handle, "i4")


def cufft_destroy(plan):
    del objects[plan]


def cufft_setautoallocation(plan, autoallocate):
    assert not autoallocate and not hasattr(objects[plan], "lengths")


def cufft_makeplanmany64(
    plan, rank, n, inembed, istride, idist, onembed, ostride, odist, type, batch, worksize
):
    assert 1 <= rank <= 3 and batch > 0 and inembed is onembed is None
    own = objects[plan]
    own.lengths, own.batch, own.type = _array(n, rank, "i8", on_gpu=False).tolist(), batch, type
    _give(worksize, WORKSPACE)


def cufft_setstream(plan, stream):
    objects[plan].stream = stream


def cufft_setworkarea(plan, workarea):
    objects[plan].workspace = _array(workarea, WORKSPACE, "u1")


def cufft_exec(kind, plan, idata, odata, direction=None):
    own, axes = objects[plan], range(1, len(objects[plan].lengths) + 1)
    assert own.type == LibraryEnum[f"CUFFT_{kind}"] and idata != odata
    space, sides = own.workspace, []
    for address, letter in ((idata, kind[0]), (odata, kind[2])):
        assert address % (16 if "Z" in kind else 8) == 0
        shape = [own.batch, *own.lengths]
        shape[-1] = shape[-1] // 2 + 1 if letter in "CZ" and kind[0] != kind[2] else shape[-1]
        sides.append(
            _array(address, math.prod(shape), TYPES[LETTERS.get(letter, 0)]).reshape(shape)
        )
    x, y = sides

    @_queue(plan)
    def work():
        space[...] = 0xFF
        if kind[0] in "RD":
            y[...] = np.fft.rfftn(x, axes=axes)
        elif kind[2] in "RD":  # it is only defined for the spectrum of a real signal
            ends = x[..., [0] if own.lengths[-1] % 2 else [0, -1]]
            assert len(axes) == 1 and not ends.imag.any()
            y[...], x[...] = np.fft.irfftn(x, own.lengths, axes, "forward"), np.nan
        else:
            transform, norm = {-1: (np.fft.fftn, "backward"), 1: (np.fft.ifftn, "forward")}[
                direction
            ]
            y[...] = transform(x, axes=axes, norm=norm)


def stand_in(name):
    """The function here for one of NVIDIA's, and the arguments that its name implies."""
    library, rest = re.fullmatch(r"(cublas|cusolverDn|cufft)(.*?)(?:_v2|_64)?", name).groups()
    if rest.endswith("_bufferSize"):
        return buffersize, [rest.removesuffix("_bufferSize")]
    if library == "cufft":
        return (
            (cufft_exec, [rest[4:]])
            if rest[:4] == "Exec"
            else (globals()[f"cufft_{rest.lower()}"], [])
        )
    if rest[0] == "X":
        return _general, [globals()[rest.lower()]]
    if rest.lower() in globals():
        return globals()[rest.lower()], []
    return globals()[re.sub("^(or|un)", "", rest[1:].lower())], [LETTERS[rest[0]]]


def _entered(name, *arguments):
    calls[name] += 1
    function, implied = stand_in(name)
    try:
        assert _driver().shim_may_call("Gemm" in name) & 1, "no context, or within a capture"
        function(*implied, *arguments)
    except BaseException:
        traceback.print_exc()
        return 7
    return 0


@functools.cache
def load(library):
    def callback(name):
        kinds = (KINDS[kind] for kind in PROTOTYPES[name].replace(" ", ""))
        return ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(functools.partial(_entered, name))

    return SimpleNamespace(**{x: callback(x) for x in PROTOTYPES if x.startswith(library)})
