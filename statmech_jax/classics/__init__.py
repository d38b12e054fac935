"""Textbook mean-field models, each short enough to copy as the start of your own."""

from statmech_jax.classics.committee import sign_committee
from statmech_jax.classics.glasses import (
    binary_perceptron,
    ising_glass,
    ising_ground_state,
    perceptron_capacity,
    spherical_glass,
    spherical_ground_state,
    spherical_perceptron,
)
from statmech_jax.classics.learning import (
    bayes_perceptron,
    classification,
    compressed_sensing,
    lasso,
    ridge,
    robust_regression,
    three_clusters,
)
from statmech_jax.classics.spectra import spectral_classification, spectral_ridge
from statmech_jax.classics.spiked import spiked_matrix
from statmech_jax.classics.superconductor import bcs
from statmech_jax.classics.textbook import (
    curie_weiss,
    gardner,
    hopfield,
    hopfield_T0,
    krauth_mezard,
    potts,
    sk,
)

__all__ = [
    "bayes_perceptron",
    "bcs",
    "binary_perceptron",
    "classification",
    "compressed_sensing",
    "curie_weiss",
    "gardner",
    "hopfield",
    "hopfield_T0",
    "ising_glass",
    "ising_ground_state",
    "krauth_mezard",
    "lasso",
    "perceptron_capacity",
    "potts",
    "ridge",
    "robust_regression",
    "sign_committee",
    "sk",
    "spectral_classification",
    "spectral_ridge",
    "spherical_glass",
    "spherical_ground_state",
    "spherical_perceptron",
    "spiked_matrix",
    "three_clusters",
]
