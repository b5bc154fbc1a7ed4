"""Puts a suggestion into a job script."""
