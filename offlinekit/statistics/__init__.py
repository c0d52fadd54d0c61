"""Figures computed from datasets, which stages and readers need."""
