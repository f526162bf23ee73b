"""Findings, reports and their renderings."""
