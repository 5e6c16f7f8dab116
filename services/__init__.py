"""The outside systems: Ray and MLflow."""
