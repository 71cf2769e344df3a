"""scikit-learn's estimators fit on tensors, and agree with their fits on NumPy's arrays."""

import os
import subprocess
import sys

import numpy as np
import pytest

import pullback as pb


def agree(make, x, y, method, attributes):
    import sklearn

    want, tolerance = make().fit(x, y), 1e4 * np.finfo(x.dtype).eps
    with sklearn.config_context(array_api_dispatch=True):
        got = make().fit(pb.asarray(x), pb.asarray(y))
        pairs = [(getattr(got, method)(pb.asarray(x)), getattr(want, method)(x))]
    for ours, theirs in pairs + [(getattr(got, name), getattr(want, name)) for name in attributes]:
        assert isinstance(ours, pb.Tensor), (want, type(ours))
        pb.testing.assert_close(ours, np.asarray(theirs), rtol=tolerance, atol=tolerance)


def fit_everything():
    from functools import partial

    from sklearn.decomposition import PCA
    from sklearn.linear_model import Ridge
    from sklearn.mixture import GaussianMixture

    rng = np.random.default_rng(0)
    for shape, dtype in ((40, 6), "float64"), ((40, 6), "float32"), ((7, 12), "float64"):
        x = (rng.standard_normal(shape) * np.arange(1, shape[1] + 1)).astype(dtype)
        y = rng.standard_normal((shape[0], 2)).astype(dtype)
        for options in (
            {"svd_solver": "full"},
            {"svd_solver": "full", "n_components": 0.8, "whiten": True},
            {"svd_solver": "covariance_eigh"},
            {"svd_solver": "randomized", "power_iteration_normalizer": "QR", "random_state": 0},
        ):
            make = partial(PCA, **{"n_components": 3} | options)
            agree(make, x, y, "transform", ["components_", "explained_variance_"])
            agree(make, x, y, "score_samples", [])
        for targets in y, y[:, 0]:
            make = partial(Ridge, alpha=0.5, solver="svd")
            agree(make, x, targets, "predict", ["coef_", "intercept_"])
    # It adds `reg_covar` through a reshape of a slice, which it takes for a view.
    make = partial(GaussianMixture, 2, init_params="random", reg_covar=0.5, random_state=0)
    agree(make, x[:, :2], y, "score_samples", ["means_", "covariances_"])


@pytest.mark.slow
def test_pca_and_ridge():
    # SciPy reads this variable once, when it is imported.
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    fit_everything()
