/* Recovers a pendulum's stiffness and friction from its swing, by gradient descent.
   pendulum.py writes the two libraries, and says how to build this. */
#include <math.h>
#include <stdio.h>

#include "misfit.h"
#include "swing.h"

#define SAMPLES 40

int main(void) {
    const double truth[2] = {9.81, 0.35};
    double times[SAMPLES], angles[SAMPLES], guess[2] = {8, 1}, speed[2] = {0, 0}, loss, slopes[2];
    swing_context simulation = {0};
    misfit_context fit = {0};

    for (int i = 0; i < SAMPLES; i++) times[i] = 0.1 * (i + 1);
    if (swing_run(&simulation, SAMPLES, truth, times, angles) != SWING_OK) {
        fprintf(stderr, "swing: %s\n", simulation.message);
        return 1;
    }
    for (int step = 0; step <= 300; step++) {
        if (misfit_run(&fit, SAMPLES, guess, times, angles, &loss, slopes) != MISFIT_OK) {
            fprintf(stderr, "misfit: %s\n", fit.message);
            return 1;
        }
        if (step % 50 == 0) {
            printf("step %3d: stiffness %.4f, friction %.4f, loss %.1e\n", step, guess[0], guess[1], loss);
        }
        for (int i = 0; i < 2; i++) {
            speed[i] = 0.8 * speed[i] - slopes[i];
            guess[i] += speed[i];
        }
    }
    return fabs(guess[0] - truth[0]) + fabs(guess[1] - truth[1]) > 1e-4;
}
