"""The few operations that every backend lowers. Everything else is composed from them."""
