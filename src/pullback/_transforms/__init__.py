"""Derivatives and batching, as functions from program to program, and control flow."""
