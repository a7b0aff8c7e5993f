"""Unit vectors, and the distances of points from an ellipsoid."""

from typing import NamedTuple

import numpy as np

from widrow.validation import Array


def normalize_rows(vectors: Array) -> Array:
    """Return `vectors` with each nonzero row scaled to unit norm."""
    unit_vectors: Array = vectors / np.maximum(_compute_row_norms(vectors), 1e-300)
    return unit_vectors


def make_fibonacci_sphere(count: int) -> Array:
    """Return `count` nearly uniformly distributed unit vectors: the spherical Fibonacci lattice."""
    z = 1 - (2 * np.arange(count) + 1) / count
    azimuths = np.pi * (3 - np.sqrt(5)) * np.arange(count)
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(azimuths), np.sqrt(1 - z**2) * np.sin(azimuths), z])


class EllipsoidProblem(NamedTuple):
    """The fit of an ellipsoid to `points`. Its parameters are the centre, then one coefficient per `basis` matrix."""

    points: Array
    basis: Array

    def build_matrix(self, parameters: Array) -> Array:
        """Return the matrix that maps the centred ellipsoid to the unit sphere."""
        return np.tensordot(parameters[3:], self.basis, 1)

    def compute_distances(self, parameters: Array) -> Array:
        """Return the first-order distance (Sampson, 1982) of each point from the ellipsoid, in the points' units.

        The algebraic residual `norm - 1` would favour a degenerate matrix near zero.
        """
        matrix = self.build_matrix(parameters)
        vectors = (self.points - parameters[:3]) @ matrix.T
        return np.ravel(
            (_compute_row_norms(vectors) - 1) / np.maximum(_compute_row_norms(normalize_rows(vectors) @ matrix), 1e-9)
        )

    def compute_jacobian(self, parameters: Array) -> Array:
        """Return the Jacobian of `compute_distances`, of shape (points, parameters)."""
        matrix = self.build_matrix(parameters)
        centered = self.points - parameters[:3]
        vectors = centered @ matrix.T
        norms, directions = np.maximum(_compute_row_norms(vectors), 1e-9), normalize_rows(vectors)
        gradients = directions @ matrix  # of the norm with respect to each point
        gradient_norms, normals = np.maximum(_compute_row_norms(gradients), 1e-9), normalize_rows(gradients)
        distances = (norms - 1) / gradient_norms
        vector_derivatives = (
            directions - distances * (normals @ matrix.T - gradient_norms * directions) / norms
        ) / gradient_norms
        # The derivative with respect to the matrix is a b' - c d': one term through `vectors`, one through `gradients`.
        a, b, c, d = (
            factor.T.copy()
            for factor in (vector_derivatives, centered, distances / gradient_norms * directions, normals)
        )
        entry_derivatives = (a[:, None] * b - c[:, None] * d).reshape(9, -1)
        return np.vstack([-matrix.T @ a, self.basis.reshape(-1, 9) @ entry_derivatives]).T

    def compute_sensitivities(self, directions: Array) -> Array:
        """Return the sensitivity of each calibrated direction to each parameter: (directions, 3, parameters)."""
        offset_sensitivities = np.broadcast_to(np.eye(3), (len(directions), 3, 3))
        return np.concatenate([offset_sensitivities, np.einsum("kij,nj->nik", self.basis, directions)], axis=2)


def _compute_row_norms(vectors: Array) -> Array:
    """Return the Euclidean norm of each row, as a column vector."""
    norms: Array = np.sqrt(np.einsum("ni,ni->n", vectors, vectors))[:, None]
    return norms
