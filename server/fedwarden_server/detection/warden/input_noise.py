"""Tests for noisy input images, from the running variances of the first BatchNorm layer."""

import numpy as np

from fedwarden_common.tensors import Array
from fedwarden_server.detection.warden.cohort import EPSILON, CohortStatistics, SignalScores

MIN_NOISE_LIMIT = 0.4  # relative to the noise variance that `analysis.batch_norm_stats` adds
MAX_BASELINE_RATIO = 3.5  # to the peers' median absolute noise estimate
MAX_STANDARD_ERRORS = 5  # of the regression coefficient
VARIANCE_FLOOR = 0.1  # of the largest channel variance, added to every channel's


def score_input_noise(cohort: CohortStatistics) -> SignalScores:
    """Returns each client's estimated input noise, over the limit for its peers.

    The log ratios of its running variances to the validation set's are regressed on the effects of
    added noise and of contrast. Noise affects high-frequency filters most; contrast does not.
    The proof is 0, because an honest client's camera may be noisy.
    """
    measured = [
        update.batch_norm_variances
        for update in cohort.updates
        if update.batch_norm_variances is not None
    ]
    variances = np.nan_to_num(np.stack(measured)).astype(float).clip(0)
    # Running variances lag behind the weights, and that error dominates in a low-variance channel.
    variances += VARIANCE_FLOOR * np.median(variances[cohort.peers, 1], axis=0).max() + EPSILON
    log_ratios = np.log(variances / variances[:, 1:2])
    excess = log_ratios[:, 0] - np.median(log_ratios[cohort.peers, 0], axis=0)
    noise, errors = np.array(
        list(map(_fit_first_coefficient, log_ratios[:, 2:], excess, strict=True))
    ).T
    noise -= np.median(noise[cohort.peers])
    limit = max(
        MIN_NOISE_LIMIT, MAX_BASELINE_RATIO * cohort.update_baseline("noise", np.abs(noise))
    )
    error_limits = MAX_STANDARD_ERRORS * np.maximum(errors, np.median(errors[cohort.peers]))
    return SignalScores(
        noise / (np.maximum(limit, error_limits) * (1 + 2 * cohort.collinearity)),
        np.zeros(len(cohort)),
        lambda _: "its BatchNorm variances show noisier images than its peers'",
    )


def _fit_first_coefficient(regressors: Array, response: Array) -> tuple[float, float]:
    """Returns the least-squares coefficient of `regressors[0]`, and its standard error."""
    pseudo_inverse = np.linalg.pinv(regressors.T)
    coefficients = pseudo_inverse @ response
    residuals = response - coefficients @ regressors
    return coefficients[0], residuals.std() * float(np.linalg.norm(pseudo_inverse[0]))
