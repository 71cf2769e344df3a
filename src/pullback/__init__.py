"""A tensor library with composable automatic differentiation and its own fusing compiler."""

from pullback._backends.profiling import profile
from pullback._graph.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from pullback._graph.dtypes import bool_ as bool
from pullback._graph.options import config
from pullback._tensor.autodiff import grad, jvp, linearize, stop_gradient, value_and_grad, vjp
from pullback._tensor.control import cond, scan, while_loop
from pullback._tensor.custom import checkpoint, custom_jvp, custom_vjp
from pullback._tensor.jacobians import hessian, jacfwd, jacrev
from pullback._tensor.jit import jit, realize
from pullback._tensor.tape import no_grad
from pullback._tensor.tensor import Tensor
from pullback._tensor.vmap import vmap

__version__ = "0.1.0"
