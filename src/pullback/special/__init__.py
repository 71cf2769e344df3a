"""Special functions, with the names and conventions of `scipy.special`.

Arguments are real, and broadcast; complex ones raise `TypeError`. An argument outside a function's
domain gives NaN. Each function has derivatives of every order in its real arguments.
"""

from pullback._array.mathematics import digamma, erf, erfc, erfinv, gammaln
from pullback._array.reductions import logsumexp
from pullback._support.hints import names as _hints
from pullback.special._functions import (
    beta,
    betainc,
    betaln,
    entr,
    erfcinv,
    erfcx,
    expit,
    gamma,
    gammainc,
    gammaincc,
    i0,
    i0e,
    i1,
    i1e,
    j0,
    j1,
    log_expit,
    log_ndtr,
    logit,
    multigammaln,
    ndtr,
    ndtri,
    polygamma,
    rel_entr,
    xlog1py,
    xlogy,
)
from pullback.special._harmonics import sph_harm_y
from pullback.special._softmax import log_softmax, softmax

__all__ = [
    "beta",
    "betainc",
    "betaln",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "expit",
    "gamma",
    "gammainc",
    "gammaincc",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "j0",
    "j1",
    "log_expit",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "multigammaln",
    "ndtr",
    "ndtri",
    "polygamma",
    "rel_entr",
    "softmax",
    "sph_harm_y",
    "xlog1py",
    "xlogy",
]

_hints.hint_module(globals())
