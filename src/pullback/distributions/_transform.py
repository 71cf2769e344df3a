"""The base of all transforms, and the transforms that are made of others."""

from collections.abc import Iterable
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import pullback as pb
from pullback._array.arguments import whole_number
from pullback._ir.node import Node
from pullback._ir.sizes import Shape
from pullback._support.pickling import pickles_as
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, peek, wrap
from pullback.distributions._constraints import Constraint, independent, real
from pullback.distributions._math import sum_last
from pullback.distributions._trees import Record, Setting, as_reals

# For each transform that caches: its last argument, its result, and the node that this had then.
# They are kept outside the transform, whose tree must not change when it is called.
_last_calls: "WeakKeyDictionary[Transform, tuple[Node, Tensor, Node]]" = WeakKeyDictionary()


class Transform(Record):
    """An invertible function with a known Jacobian. It is a tree, and `t(x)` applies it.

    A subclass sets `domain`, `codomain` and `bijective`, and defines `_call`, `_inverse` and
    `log_abs_det_jacobian`.

    Args:
        cache_size: With 1, the inverse of the last result is its argument, even where rounding has
            lost that, as when `tanh` gives 1.

    >>> pb.distributions.ExpTransform().inv(1.0).item()
    0.0
    """

    bijective = False
    _cache_size = Setting(0)

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"{type(self).__name__}: cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size

    @property
    def domain(self) -> Constraint:
        """The set of its arguments."""
        raise NotImplementedError(f"{type(self).__name__} has no domain")

    @property
    def codomain(self) -> Constraint:
        """The set of its results."""
        raise NotImplementedError(f"{type(self).__name__} has no codomain")

    @property
    def sign(self) -> Any:
        """1 where a function of single numbers rises, and -1 where it falls."""
        raise NotImplementedError(f"{type(self).__name__} is not monotone")

    @property
    def inv(self) -> "Transform":
        """The inverse transform."""
        return InverseTransform(self)

    def __call__(self, x: Any) -> Tensor:
        x = self._real(x)
        y: Tensor = self._call(x)
        if self._cache_size:
            _last_calls[self] = read(x), y, peek(y)
        return y

    def _invert(self, y: Any) -> Tensor:
        last = _last_calls.get(self) if self._cache_size else None
        if last and y is last[1] and peek(y) is last[2]:
            return wrap(last[0])
        x: Tensor = self._inverse(self._real(y))
        return x

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Tensor:
        """The logarithm of the factor by which it stretches volumes at `x`, where it gives `y`."""
        return pb.asarray(self._log_det(self._real(x), self._real(y)))

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the result for an argument of this shape."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of the argument for a result of this shape."""
        return shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _for_ndim(self, ndim: int) -> "Transform":
        """This transform, for arguments that have so many axes until `vmap` adds to them."""
        return self

    def _real(self, x: Any) -> Tensor:
        return as_reals(type(self).__name__, x)[0]

    def _call(self, x: Tensor) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define _call")

    def _inverse(self, y: Tensor) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no inverse")

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")


@pickles_as("pullback.distributions.InverseTransform")
class InverseTransform(Transform):
    def __init__(self, transform: Transform) -> None:
        self._transform = transform

    @property
    def bijective(self) -> bool:  # type: ignore[override]
        return self._transform.bijective

    @property
    def domain(self) -> Constraint:
        return self._transform.codomain

    @property
    def codomain(self) -> Constraint:
        return self._transform.domain

    @property
    def sign(self) -> Any:
        return self._transform.sign

    @property
    def inv(self) -> Transform:
        return self._transform

    def __call__(self, x: Any) -> Tensor:
        return self._transform._invert(x)

    def _invert(self, y: Any) -> Tensor:
        return self._transform(y)

    def _for_ndim(self, ndim: int) -> Transform:
        return InverseTransform(self._transform._for_ndim(ndim))

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        return -self._transform.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._transform.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._transform.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{self._transform!r}.inv"


def list_transforms(operation: str, transforms: Any) -> list[Transform]:
    parts = list(transforms) if isinstance(transforms, Iterable) else [transforms]
    for part in parts:
        if not isinstance(part, Transform):
            raise TypeError(f"{operation}: expected a Transform, not {part!r}")
    return parts


def _added_axes(part: Transform) -> int:
    return part.codomain.event_dim - part.domain.event_dim


class ComposeTransform(Transform):
    """Applies the `parts` in turn.

    >>> D = pb.distributions
    >>> D.ComposeTransform([D.ExpTransform(), D.AffineTransform(1.0, 2.0)])(0.0).item()
    3.0
    """

    def __init__(self, parts: Iterable[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = list_transforms("ComposeTransform", parts)

    @property
    def bijective(self) -> bool:  # type: ignore[override]
        return all(part.bijective for part in self.parts)

    @property
    def _event_ndim(self) -> int:
        """The axes of an argument that some part joins."""
        ndim = 0
        for part in reversed(self.parts):
            ndim = max(ndim - _added_axes(part), part.domain.event_dim)
        return ndim

    @property
    def domain(self) -> Constraint:
        first = self.parts[0].domain if self.parts else real
        return independent(first, self._event_ndim - first.event_dim)

    @property
    def codomain(self) -> Constraint:
        last = self.parts[-1].codomain if self.parts else real
        ndim = self._event_ndim + sum(map(_added_axes, self.parts))
        return independent(last, ndim - last.event_dim)

    @property
    def sign(self) -> Any:
        return reduce(lambda sign, part: sign * part.sign, self.parts, 1)

    def _for_ndim(self, ndim: int) -> "ComposeTransform":
        parts = []
        for part in self.parts:
            parts.append(part._for_ndim(ndim))
            ndim += _added_axes(part)
        return self._replace(parts=parts)

    def _call(self, x: Tensor) -> Any:
        return reduce(lambda x, part: part(x), self.parts, x)

    def _inverse(self, y: Tensor) -> Any:
        return reduce(lambda y, part: part.inv(y), reversed(self.parts), y)

    def _log_det(self, x: Tensor, y: Tensor) -> Any:
        ndim = self._event_ndim
        total = pb.zeros(x.shape[: x.ndim - ndim], dtype=x.dtype)
        for number, part in enumerate(self.parts, 1):
            result = y if number == len(self.parts) else part(x)
            own = part.log_abs_det_jacobian(x, result)
            total = total + sum_last(own, ndim - part.domain.event_dim)
            x, ndim = result, ndim + _added_axes(part)
        return total

    def forward_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.forward_shape(shape), self.parts, shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.inverse_shape(shape), reversed(self.parts), shape)

    def __repr__(self) -> str:
        return f"ComposeTransform({self.parts})"


class IndependentTransform(ComposeTransform):
    """`base_transform`, with its log-determinant summed over that many more of the last axes.

    >>> t = pb.distributions.IndependentTransform(pb.distributions.ExpTransform(), 1)
    >>> t.log_abs_det_jacobian(x := pb.ones(3), t(x)).item()
    3.0
    """

    reinterpreted_batch_ndims = Setting(0)

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__([base_transform], cache_size)
        self.reinterpreted_batch_ndims = whole_number(
            "IndependentTransform", "reinterpreted_batch_ndims", reinterpreted_batch_ndims, 0
        )

    @property
    def base_transform(self) -> Transform:
        """The transform that it applies."""
        return self.parts[0]

    @property
    def _event_ndim(self) -> int:
        return super()._event_ndim + self.reinterpreted_batch_ndims

    def __repr__(self) -> str:
        return f"IndependentTransform({self.base_transform!r}, {self.reinterpreted_batch_ndims})"
