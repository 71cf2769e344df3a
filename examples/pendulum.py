"""Export a simulated pendulum and its gradient as C libraries, for pendulum.c to call.

python examples/pendulum.py build
cc -I build examples/pendulum.c build/swing.a build/misfit.a -lm -o build/pendulum
build/pendulum
"""

import argparse
from pathlib import Path

import numpy as np

import pullback as pb


@pb.script
def swing(parameters, times):
    """The angle at each time, for a stiffness and a friction."""
    angle, speed, now, angles = 1.0, 0.0, 0.0, np.zeros_like(times)
    for i in range(len(times)):
        step = (times[i] - now) / 20
        for _ in range(20):
            speed -= step * (parameters[0] * np.sin(angle) + parameters[1] * speed)
            angle += step * speed
        angles[i], now = angle, times[i]
    return angles


def misfit(parameters, times, angles):
    loss, slopes = pb.value_and_grad(lambda p: pb.mean((swing(p, times) - angles) ** 2))(parameters)
    return {"loss": loss, "slopes": slopes}


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to write the libraries")
    (folder := parser.parse_args(argv).folder).mkdir(parents=True, exist_ok=True)
    parameters, series = pb.Spec((2,), pb.float64), pb.Spec(("samples",), pb.float64)
    pb.export(folder / "swing.a", swing, parameters, series)
    pb.export(folder / "misfit.a", misfit, parameters, series, series)


if __name__ == "__main__":
    main()
