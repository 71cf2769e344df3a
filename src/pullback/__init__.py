"""A tensor library with composable automatic differentiation and its own fusing compiler."""

import importlib as _importlib
import typing as _typing

# fmt: off
# isort: off
from pullback._runtime.profiling import profile
from pullback._support.dtypes import (
    bfloat16, complex64, complex128, float16, float32, float64, int8, int16, int32, int64, uint8,
    uint16, uint32, uint64, bool_ as bool,
)
from pullback._support.options import config
from pullback._tracing.autodiff import (
    grad, jvp, linear_transpose, linearize, stop_gradient, value_and_grad, vjp,
)
from pullback._tracing.control import cond, scan, while_loop
from pullback._tracing.loop_functions import associative_scan, fori_loop, switch
from pullback._tracing.custom import checkpoint, custom_jvp, custom_vjp
from pullback._array.einsum.function import einsum
from pullback._array.aliases import (
    absolute, amax, amin, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, concatenate,
    conjugate, e, inf, invert, left_shift, mod, nan, newaxis, pi, power, right_shift, true_divide,
)
from pullback._array.arithmetic import (
    abs, add, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift,
    bitwise_xor, clip, divide, divmod, equal, floor_divide, greater, greater_equal, less,
    less_equal, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply,
    negative, not_equal, positive, pow, reciprocal, remainder, square, subtract,
)
from pullback._array.calculus import diff, interp, trapezoid
from pullback._array.closeness import allclose, array_equal, isclose
from pullback._array.creation import (
    arange, empty, empty_like, eye, full, full_like, identity, linspace, logspace, meshgrid, mgrid,
    ones, ones_like, tril, triu, zeros, zeros_like,
)
from pullback._array.dynamic_slices import dynamic_slice, dynamic_update_slice
from pullback._array.histograms import cov, histogram
from pullback._array.exchange import array, asarray, astype, copy, from_dlpack
from pullback._array.indexing import take, take_along_axis
from pullback._array.inspection import (
    __array_namespace_info__, can_cast, finfo, iinfo, isdtype, result_type,
)
from pullback._array.joining import (
    append, array_split, column_stack, concat, hstack, split, stack, unstack, vstack,
)
from pullback._array import mathematics as _mathematics
from pullback._array.mathematics import *  # noqa: F403
from pullback._array.products import (
    cross, diag, diagonal, dot, inner, kron, matmul, outer, tensordot, trace, vdot, vecdot,
)
from pullback._array.reductions import (
    all, any, count_nonzero, cumprod, cumsum, cumulative_prod, cumulative_sum, logsumexp, max, mean,
    min, prod, std, sum, var,
)
from pullback._array.repeating import pad, repeat, roll, tile
from pullback._array.searching import (
    argmax, argmin, argsort, argwhere, flatnonzero, nonzero, searchsorted, sort, topk,
    unravel_index, where,
)
from pullback._array.segments import (
    segment_max, segment_mean, segment_min, segment_prod, segment_softmax, segment_sum,
)
from pullback._array.sets import (
    isin, unique, unique_all, unique_counts, unique_inverse, unique_values,
)
from pullback._array.shapes import (
    atleast_1d, atleast_2d, broadcast_arrays, broadcast_shapes, broadcast_to, expand_dims, flip,
    matrix_transpose, moveaxis, ndim, permute_dims, ravel, reshape, shape, size, squeeze, swapaxes,
    transpose,
)
from pullback._array.statistics import (
    average, bincount, median, nanmax, nanmean, nanmin, nansum, percentile,
    ptp, quantile,
)
from pullback._tracing.jacobians import hessian, jacfwd, jacrev
from pullback._tracing.jit import jit, realize
from pullback._tracing.specs import Spec, compile, eval_shape
from pullback._array.structured import structured
from pullback._tensor.autocast import autocast
from pullback._tensor.tape import no_grad
from pullback._tensor.tensor import Tensor
from pullback._tracing.vmap import vmap
from pullback._tracing.ufuncs import bind_ufunc_methods as _bind_ufunc_methods
from pullback._array.binding import bind_methods as _bind_methods
from pullback._migration import restore_old_paths as _restore_old_paths
from pullback._support import pickling as _pickling
from pullback._support.hints import names as _hints
# isort: on

__all__ = [  # noqa: RUF022
    "Spec", "Tensor", "__array_namespace_info__", "abs", "absolute", "add", "all", "allclose",
    "amax", "amin", "any", "append", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "argmax", "argmin", "argsort", "argwhere", "array", "array_equal",
    "array_split", "asarray", "associative_scan", "astype", "atleast_1d", "atleast_2d", "autocast",
    "average", "bfloat16", "bincount", "bitwise_and", "bitwise_invert", "bitwise_left_shift",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_arrays",
    "broadcast_shapes", "broadcast_to", "callback", "can_cast", "checkpoint", "clip",
    "column_stack", "compile", "complex128", "complex64", "concat", "concatenate", "cond", "config",
    "conjugate", "copy", "count_nonzero", "cov", "cross", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "custom_jvp", "custom_vjp", "data", "debug_print", "diag", "diagonal", "diff",
    "distributed", "distributions", "divide", "divmod", "dot", "dynamic_slice",
    "dynamic_update_slice", "e", "einsum", "empty", "empty_like", "equal", "eval_shape",
    "expand_dims", "explain", "export", "eye", "fft", "finfo", "flatnonzero", "flip", "float16",
    "float32", "float64", "floor_divide", "fori_loop", "from_dlpack", "full", "full_like", "grad",
    "greater", "greater_equal", "hessian", "histogram", "hstack", "identity", "iinfo", "inf",
    "inner", "int16", "int32", "int64", "int8", "integrate", "interp", "invert", "isclose",
    "isdtype", "isin", "jacfwd", "jacrev", "jit", "jvp", "kernel", "kron", "left_shift", "less",
    "less_equal", "linalg", "linear_transpose", "linearize", "linspace", "load", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logspace", "logsumexp", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "median", "meshgrid", "metrics", "mgrid", "min",
    "minimum", "mod", "models", "moveaxis", "multiply", "nan", "nanmax", "nanmean", "nanmin",
    "nansum", "ndim", "negative", "newaxis", "nn", "no_grad", "nonzero", "not_equal", "ones",
    "ones_like", "onnx", "optim", "optimize", "outer", "pad", "percentile", "permute_dims", "pi",
    "positive", "pow", "power", "prod", "profile", "ptp", "quantile", "random", "ravel", "realize",
    "reciprocal", "remainder", "repeat", "reshape", "result_type", "right_shift", "roll", "save",
    "scan", "script", "searchsorted", "segment_max", "segment_mean", "segment_min", "segment_prod",
    "segment_softmax", "segment_sum", "shape", "size", "sort", "sparse", "special", "split",
    "square", "squeeze", "stack", "std", "stop_gradient", "structured", "subtract", "sum",
    "swapaxes", "switch", "take", "take_along_axis", "tensordot", "testing", "tile", "topk",
    "trace", "train", "transpose", "trapezoid", "tree", "tril", "triu", "true_divide", "uint16",
    "uint32", "uint64", "uint8", "unique", "unique_all", "unique_counts", "unique_inverse",
    "unique_values", "unravel_index", "unstack", "value_and_grad", "var", "vdot", "vecdot", "vjp",
    "vmap", "vstack", "where", "while_loop", "zeros", "zeros_like",
]
__all__ += _mathematics.__all__

# The names in each file of `_extras`, which loads when one of them is first used.
_EXTRAS = {
    "arranging": "atleast_3d block delete dstack fliplr flipud hsplit insert rot90 vsplit",
    "convolution": "convolve correlate",
    "elementwise": "around cbrt degrees fmax fmin fmod heaviside isneginf isposinf radians select "
    "sinc",
    "indices": "diag_indices diag_indices_from indices ix_ lexsort ogrid ravel_multi_index tri "
    "tril_indices tril_indices_from triu_indices triu_indices_from",
    "mapping": "apply_along_axis vectorize",
    "nans": "nanargmax nanargmin nancumprod nancumsum nanmedian nanpercentile nanprod nanquantile "
    "nanstd nanvar",
    "polynomials": "polyder polyfit polyint polyval vander",
    "sampled": "geomspace gradient unwrap",
    "sets": "intersect1d setdiff1d union1d",
    "statistics": "corrcoef digitize histogram2d",
}
__all__ += ["ndimage", "signal", *" ".join(_EXTRAS.values()).split()]
# fmt: on

__version__ = "0.2.0"
__array_api_version__ = "2025.12"

_unpickle = _pickling._unpickle  # stored pickles call it by this name

_bind_methods()
_bind_ufunc_methods()
_hints.hint_module(globals(), checkpoint, compile, grad, jit, scan, value_and_grad, vmap)
_hints.hint_attributes(config)
_hints.hint_imports()
_pickling.register_public_names(globals())
_restore_old_paths({name: globals()[name] for name in __all__ if name in globals()})

_LOADED_LATER = {
    "callback": "_tracing.callback",
    "debug_print": "_tracing.debugging",
    "explain": "_inspect.explain",
    "export": "_export.function",
    "kernel": "_tracing.custom_kernel.function",
    "load": "_files.trees",
    "save": "_files.trees",
    "script": "_tracing.script.function",
}
_LOADED_LATER |= {x: f"_extras.{file}" for file, names in _EXTRAS.items() for x in names.split()}

if _typing.TYPE_CHECKING:
    from pullback import (
        data,
        distributed,
        distributions,
        fft,
        integrate,
        linalg,
        metrics,
        models,
        ndimage,
        nn,
        onnx,
        optim,
        optimize,
        random,
        signal,
        sparse,
        special,
        testing,
        train,
        tree,
    )
    from pullback._export.function import export
    from pullback._extras.arranging import *  # noqa: F403
    from pullback._extras.convolution import *  # noqa: F403
    from pullback._extras.elementwise import *  # noqa: F403
    from pullback._extras.indices import *  # noqa: F403
    from pullback._extras.mapping import *  # noqa: F403
    from pullback._extras.nans import *  # noqa: F403
    from pullback._extras.polynomials import *  # noqa: F403
    from pullback._extras.sampled import *  # noqa: F403
    from pullback._extras.sets import *  # noqa: F403
    from pullback._extras.statistics import *  # noqa: F403
    from pullback._files.trees import load, save
    from pullback._inspect.explain import explain
    from pullback._tracing.callback import callback
    from pullback._tracing.custom_kernel.function import kernel
    from pullback._tracing.debugging import debug_print
    from pullback._tracing.script.function import script
else:

    def __getattr__(name):
        """Load the heavier parts on first use."""
        if name in _LOADED_LATER:
            module = _importlib.import_module(f"pullback.{_LOADED_LATER[name]}")
            globals()[name] = getattr(module, name)
            _pickling.register_public_names(globals())
            return globals()[name]
        if name in __all__:
            return _importlib.import_module(f"pullback.{name}")
        _hints.refuse_in_module(__name__, name)

    def __dir__():
        return sorted({*globals(), *__all__})
