"""Constants, and NumPy's names for functions that the Array API standard calls otherwise."""

import math

from pullback._array import arithmetic, joining, mathematics, reductions

e = math.e
inf = math.inf
nan = math.nan
pi = math.pi
newaxis = None

absolute = arithmetic.abs
amax = reductions.max
amin = reductions.min
arccos = mathematics.acos
arccosh = mathematics.acosh
arcsin = mathematics.asin
arcsinh = mathematics.asinh
arctan = mathematics.atan
arctan2 = mathematics.atan2
arctanh = mathematics.atanh
concatenate = joining.concat
conjugate = mathematics.conj
invert = arithmetic.bitwise_invert
left_shift = arithmetic.bitwise_left_shift
mod = arithmetic.remainder
power = arithmetic.pow
right_shift = arithmetic.bitwise_right_shift
true_divide = arithmetic.divide
