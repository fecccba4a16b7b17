"""A run's verdict, and its forms: terminal, JSON, JUnit and HTML."""

from tapgate.gates.report.report import Report

__all__ = ["Report"]
