"""Figures computed from datasets: statistics, checks, differences and reports."""
