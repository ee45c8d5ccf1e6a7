"""Measurements behind single design choices."""
